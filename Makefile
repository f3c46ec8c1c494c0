# Each target makes the environments that it needs. TORCH= takes the newest build; PYTHON= picks the interpreter.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TRANSFORMERS_v4 = 'transformers==4.57.*' 'peft<1'  # peft 1 needs transformers 5
TRANSFORMERS_v5 = 'transformers>=5,<6'
FLOORS = $(shell sed -n 's/^    \([A-Za-z_.]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg)
pytest = CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= .venv-$(1)/bin/python -m pytest -q -n 2 --dist worksteal -p no:cacheprovider \
	--basetemp=.venv-$(1)/scratch
# What differs on transformers 4.57: Trainer's phases, saving and loading, and how a model calls its layers.
ON_4_57 = $(addprefix tests/,test_upstream.py test_released.py test_twins.py trainer freezing/test_architectures.py \
	storage/test_streamed_saves.py storage/test_lending.py storage/test_trained_on_host.py schedule/test_streaming.py \
	schedule/test_sweeps.py lint/test_start_rules.py lint/test_resume_rules.py export)
ON_4_57_SLOW = $(addprefix tests/,engines/test_saves_on_engines.py engines/test_streaming_on_engines.py) \
	tests/cli/test_launchers.py::test_run_freezes_a_script_and_passes_its_status_through

.PHONY: demo test test-all test-4.57 test-gpu lint wheel clean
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

# The first case of each everyday test, or with ARGS every case that they pick.
test: .venv-v5/ready
	$(call pytest,v5) --card -m "not slow and not cpu$(if $(ARGS),, and not further)" $(ARGS)

# That and the rest: the other cases, engines, launchers, what differs on transformers 4.57, and a smoke set on the
# oldest releases that setup.cfg allows.
test-all: test .venv-v4/ready .venv-oldest/ready
	$(call pytest,v5) --card -m "further or (slow and card)"
	$(call pytest,v5) -m "(slow or cpu) and not card"
	$(call pytest,v4) --card -m "not slow and not cpu" $(ON_4_57)
	$(call pytest,v4) $(ON_4_57_SLOW)
	$(call pytest,oldest) -m smoke

# Everything on transformers 4.57, as before a release.
test-4.57: .venv-v4/ready
	$(call pytest,v4) --card -m "not slow and not cpu"
	$(call pytest,v4) -m "(slow or cpu) and not card"

# Everything on CUDA, with the libraries that $(PYTHON) has. It installs nothing.
# Each test is named as it ends, since a rented machine may be gone before the summary.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PYTHON) -m pytest -v -p no:cacheprovider $(ARGS)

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
