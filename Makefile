PYTHON ?= python3
VENV ?= .venv
# Installed only where $(PYTHON) has no torch of its own. For PyTorch's CPU build, add its index to this.
TORCH ?= torch==2.13.0
DEMO_DIR ?= runs/demo
# The lowest versions that setup.cfg allows.
OLDEST = trl==1.16.0 transformers==5.23.0 peft==0.20.0 accelerate==1.12.0 datasets==4.7.0

PIP = $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint test-oldest

demo: $(VENV)/.has-package
	$(VENV)/bin/python -m trl_zvp demo --output_dir $(DEMO_DIR)

test: $(VENV)/.has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup $(TESTS)

lint: $(VENV)/.has-dev
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="$(OLDEST)"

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
