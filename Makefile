# Every target sets up what it needs. To use an environment that you already have, such as one
# with a CUDA build of torch: make gpu-check VENV=$VIRTUAL_ENV TORCH=torch
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
FLOOR_PYTHON ?= python3.10

RUN := $(VENV)/bin/python
CORE_TESTS := tests/core tests/integrations/cameras --ignore tests/integrations/cameras/test_command.py
CORE_TEST_TOOLS := pytest hypothesis mpmath scipy

.PHONY: demo test lint benchmark gpu-check test-floor test-newest

demo: $(VENV)/.splat
	$(RUN) -m gradsurgery_integrations demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

benchmark: $(VENV)/.dev
	$(RUN) -m tests.benchmarks

gpu-check: $(VENV)/.dev
	$(RUN) -c "import torch; assert torch.cuda.is_available(), 'gpu-check needs a CUDA device'"
	$(RUN) -c "import gsplat.cuda._backend"  # Compiles gsplat once, before the workers need it.
	OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n auto --maxprocesses 12 -m gpu
	$(RUN) -m tests.benchmarks --quick
	$(RUN) -m gradsurgery_integrations demo

# The library and the sampler on the oldest and the newest stack that they support.
test-floor:
	$(FLOOR_PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install -q "torch==2.1.0" "numpy==1.22.4" "numba==0.59.*" "scipy==1.11.*" $(CORE_TEST_TOOLS)
	PYTHONPATH=integrations .venv-floor/bin/python -m pytest -q $(CORE_TESTS)

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade torch numpy numba $(CORE_TEST_TOOLS)
	PYTHONPATH=integrations .venv-newest/bin/python -m pytest -q $(CORE_TESTS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.splat: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q "$(TORCH)" -e ".[splat]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q "$(TORCH)" -e ".[splat,dev]"
	touch $@ $(VENV)/.splat
