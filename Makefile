# Each target makes the environments that it needs. TORCH= takes the newest build; PYTHON= picks the interpreter.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TRANSFORMERS_v4 = 'transformers==4.57.*' 'peft<1'  # peft 1 needs transformers 5
TRANSFORMERS_v5 = 'transformers>=5,<6'
FLOORS = $(shell sed -n 's/^    \([A-Za-z_]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg)
pytest = CUDA_VISIBLE_DEVICES= .venv-$(1)/bin/python -m pytest -q -n 2 --dist worksteal -p no:cacheprovider \
	--basetemp=.venv-$(1)/scratch
# What the simulated card runs: every day the heart of streaming, and in full every test that trains in one process.
STREAMING = tests/storage/test_lending.py tests/storage/test_card_memory.py tests/schedule/test_streaming.py
ONE_PROCESS = $(addprefix tests/,checkpoints freezing schedule storage trainer test_released.py test_twins.py)

.PHONY: demo test test-all test-gpu lint wheel clean
.PRECIOUS: .venv-%/ready

.venv-%/ready: setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q $(or $(TORCH),torch)
	.venv-$*/bin/pip install -q $(if $(TRANSFORMERS_$*),-e '.[dev]' $(TRANSFORMERS_$*),-e .)
	touch $@

.venv-oldest/ready: setup.cfg
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q $(filter-out deepspeed%,$(FLOORS)) pytest pytest-xdist setuptools wheel
	.venv-oldest/bin/pip install -q --no-build-isolation $(FLOORS) -e '.[deepspeed,peft]'
	.venv-oldest/bin/pip uninstall -qy triton  # with it, that DeepSpeed cannot be imported without a GPU
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/hf-freeze demo

# The everyday suite.
test: .venv-v5/ready
	$(call pytest,v5) -m "not slow" $(ARGS)
	$(call pytest,v5) --card -m "not slow" $(STREAMING) $(ARGS)

# The rest: the engines, the launchers and the sweep, everything on transformers 4.57, and a smoke set on the oldest
# releases that setup.cfg allows.
test-all: test .venv-v4/ready .venv-oldest/ready
	$(call pytest,v5) -m slow $(ARGS)
	$(call pytest,v5) --card -m "card or not slow" $(ONE_PROCESS) $(addprefix --ignore=,$(STREAMING)) $(ARGS)
	$(call pytest,v4) $(ARGS)
	$(call pytest,v4) --card -m "not slow" $(ONE_PROCESS) $(ARGS)
	$(call pytest,oldest) -m smoke $(ARGS)

# Everything on CUDA, with the libraries that $(PYTHON) has. It installs nothing.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PYTHON) -m pytest -q -p no:cacheprovider $(ARGS)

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
