# Every target sets up what it needs. To use an environment that you already have, such as one
# with a CUDA build of torch: make gpu-check VENV=$VIRTUAL_ENV TORCH=torch
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
FLOOR_PYTHON ?= $(firstword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.7*/bin/python) python3.7)
SCENES ?= city

RUN := $(VENV)/bin/python
CORE_TESTS := tests/core $(addprefix tests/integrations/,cameras splatting repos)
CORE_TEST_TOOLS := pytest hypothesis mpmath scipy

.PHONY: demo test lint docs benchmark viewers gpu-check test-floor test-newest

demo: $(VENV)/.splat
	$(RUN) -m gradsurgery_integrations demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# A warning, such as a broken link or a public name without a docstring, is an error.
docs: $(VENV)/.dev
	$(RUN) -m sphinx -q -E -W --keep-going -c docs . results/site

benchmark: $(VENV)/.dev
	$(RUN) -m tests.benchmarks

# Needs npm and chromium on the PATH. More scenes: make viewers SCENES="city path/to/scene"
viewers: $(VENV)/.dev results/viewers/package.json
	$(RUN) -m tests.benchmarks.viewers $(SCENES)

results/viewers/package.json: tests/benchmarks/viewer_pages/package.json
	mkdir -p $(@D)
	cp $< $@
	npm install --prefix $(@D) --ignore-scripts || (rm $@; false)

gpu-check: $(VENV)/.dev
	$(RUN) -c "import torch; assert torch.cuda.is_available(), 'gpu-check needs a CUDA device'"
	$(RUN) -c "import gsplat.cuda._backend"  # Compiles gsplat once, before the workers need it.
	OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n auto --maxprocesses 12 -m gpu
	$(RUN) -m tests.benchmarks --quick
	$(RUN) -m gradsurgery_integrations demo

# Saves each run as it ends, and goes on where it stopped. CHECK= skips gpu-check.
# make gpu-study SCENE=path/to/train GSPLAT=path/to/checkout GSPLAT_PYTHON=its/python MINUTES=25
MINUTES ?= 60
CHECK ?= $(MAKE) gpu-check
.PHONY: gpu-study
gpu-study: $(VENV)/.dev
	$(RUN) -m tests.benchmarks.gpu_study --minutes $(MINUTES) --check "$(CHECK)" \
		$(if $(SCENE),--scene "$(SCENE)") $(if $(GSPLAT),--gsplat "$(GSPLAT)") \
		$(if $(GSPLAT_PYTHON),--gsplat-python "$(GSPLAT_PYTHON)") $(STUDY_FLAGS)

# The library, the sampler and the splatting helpers on the oldest and the newest stack.
test-floor: .venv-floor/.ready
	OMP_NUM_THREADS=1 .venv-floor/bin/python -m pytest -q -n 2 --dist loadfile $(CORE_TESTS)

.venv-floor/.ready: pyproject.toml
	$(FLOOR_PYTHON) -m venv .venv-floor
	.venv-floor/bin/python -m pip install -q --upgrade pip
	.venv-floor/bin/python -m pip install -q "torch==1.12.1" -e . pytest-xdist $(CORE_TEST_TOOLS)
	touch $@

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
