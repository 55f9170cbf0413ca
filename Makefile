PYTHON ?= python3
VENV ?= .venv
# Installed only where $(PYTHON) has no torch of its own. For PyTorch's CPU build, add its index to this.
TORCH ?= torch==2.13.0
DEMO_DIR ?= runs/demo
DEVICE ?= cuda
REPORT ?= runs/gpu-report.md
WHEELS ?= build/gpu-wheels
# The version of Python on the machine with the GPU, which is taken to be Linux on x86-64.
GPU_PYTHON ?= 3.12
# The lowest versions that setup.cfg allows.
OLDEST = trl==1.16.0 transformers==5.23.0 peft==0.22.0 accelerate==1.12.0 datasets==4.7.0
QUICK = tests/method tests/sampling tests/test_config.py tests/trainers/test_private_names.py \
	tests/trainers/test_zvp_reference.py tests/trainers/test_combinations.py

# Compiling every installed file takes minutes. Python compiles and keeps the few that are imported.
unexport PYTHONDONTWRITEBYTECODE
PIP = $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile

.PHONY: demo test test-quick test-hooks-oldest lint test-oldest gpu-report gpu-wheels

demo: $(VENV)/.has-package
	$(VENV)/bin/python -m trl_zvp demo --output_dir $(DEMO_DIR)

test: $(VENV)/.has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup $(TESTS)

test-quick: $(VENV)/.has-dev
	$(VENV)/bin/python -m pytest -q -n 2 $(QUICK)

# The private names and the reference steps on the oldest TRL and transformers, laid over the main environment.
test-hooks-oldest: $(VENV)/.has-dev
	$(PIP) --no-deps --upgrade --target $(VENV)/oldest $(wordlist 1,2,$(OLDEST))
	PYTHONPATH=$(VENV)/oldest $(VENV)/bin/python -m pytest -q tests/trainers/test_private_names.py tests/method/test_rules.py

lint: $(VENV)/.has-dev
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="$(OLDEST)"

# Run this where there is a network, and take the folder along with the repository.
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --dest $(WHEELS) \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--requirement benchmarks/gpu-wheels.txt

# This downloads nothing. It lays the gathered wheels over $(PYTHON)'s packages, or else uses what is installed.
gpu-report:
ifeq ($(wildcard $(WHEELS)/*.whl),)
	$(firstword $(wildcard $(VENV)/bin/python) $(PYTHON)) -m benchmarks.gpu_report --device $(DEVICE) --output $(REPORT)
else
	site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && \
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --no-index --no-deps --target "$$site" \
		$(WHEELS)/*.whl && \
	PYTHONPATH="$(CURDIR):$$site" $(PYTHON) -m benchmarks.gpu_report --device $(DEVICE) --output $(REPORT)
endif

# A torch that $(PYTHON) already has is shared through a .pth file. That works from another virtual environment too.
$(VENV)/.has-torch:
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	if outer=$$($(PYTHON) -c 'import torch; assert torch.__version__ >= "2.8"; print(torch.__path__[0])' 2>/dev/null); \
	then dirname "$$outer" > "$$($(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer-torch.pth"; \
	fi
	$(VENV)/bin/python -c 'import torch' 2>/dev/null || $(PIP) $(TORCH)
	touch $@

$(VENV)/.has-package: setup.cfg | $(VENV)/.has-torch
	$(PIP) -e . $(PINS)
	touch $@

$(VENV)/.has-dev: setup.cfg | $(VENV)/.has-torch
	$(PIP) -e '.[dev]' $(PINS)
	touch $@ $(VENV)/.has-package
