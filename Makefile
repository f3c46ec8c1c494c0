# Each target makes the environments that it needs. TORCH= takes the newest build; PYTHON= picks the interpreter.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TRANSFORMERS_v4 = transformers==4.57.*
TRANSFORMERS_v5 = transformers>=5,<6

.PHONY: demo test test-v4 test-v5 lint wheel clean
.PRECIOUS: .venv-%/ready

.venv-%/ready: setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q $(or $(TORCH),torch)
	.venv-$*/bin/pip install -q $(if $(TRANSFORMERS_$*),-e '.[dev]' '$(TRANSFORMERS_$*)',-e .)
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/hf-freeze demo

# The environments are made one after the other, since both write the same egg-info. The suites then run side by side.
test: .venv-v4/ready .venv-v5/ready
	$(MAKE) -j2 --output-sync=target test-v4 test-v5

test-v4 test-v5: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -q -p no:cacheprovider --basetemp=.venv-$*/scratch $(ARGS)

lint: .venv-v5/ready
	.venv-v5/bin/ruff check .
	.venv-v5/bin/ruff format --check .
	.venv-v5/bin/mypy
	.venv-v5/bin/lint-imports --no-cache

wheel: .venv-v5/ready
	rm -rf dist
	.venv-v5/bin/python -m build

clean:
	rm -rf .venv-* build dist *.egg-info
