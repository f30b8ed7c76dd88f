# `make demo` and `make test` install into .venv first. Set TORCH to choose a build of PyTorch.
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-oldest-triton test-every-card test-slow test-nodes test-package test-sglang lint

demo: $(VENV)/.installed
	$(BIN)/foveate demo $(CLIPS) --out demo

test: $(VENV)/.installed-dev
	$(PYTEST)

# The kernels must also compile, and fit, with the versions of Triton and NVRTC that come with the
# oldest supported PyTorch.
OLDEST = PYTHONPATH=$(abspath $(VENV))/oldest \
  LD_LIBRARY_PATH=$(abspath $(VENV))/oldest/nvidia/cu13/lib LD_PRELOAD=libnvrtc.so.13
COMPILING = $(PYTEST) tests/kernels/test_compile.py

test-oldest-triton: $(VENV)/oldest
	$(OLDEST) $(COMPILING) -k "(triton or mma) and (90 or 89)"

test-every-card: $(VENV)/oldest
	$(COMPILING) -k triton -m ""
	$(OLDEST) $(COMPILING) -m ""

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m exhaustive tests/pipelines tests/runtime tests/train tests/distributed/test_group.py

test-nodes: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m "" tests/distributed/test_nodes.py

test-package: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m "" tests/test_package.py

# SGLang binds every interface, so its tests run in a network namespace that has only loopback.
test-sglang: $(VENV)/.installed-dev $(VENV)/sglang/.installed
	FOVEATE_TEST_SGLANG=$(abspath $(VENV))/sglang unshare --map-root-user --net \
	  sh -c 'ip link set lo up && $(BIN)/pytest -q tests/sglang'

# SGLang's own requirements need a GPU. So do torchvision's two modules of registrations.
$(VENV)/sglang/.installed: tests/sglang/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r tests/sglang/requirements.txt
	$(@D)/bin/pip install --no-deps sglang==1.0.1 torchvision==0.28.0 -e .
	sed -i '/^    _\(autograd\|meta\)_registrations,/d' $(@D)/lib/*/site-packages/torchvision/__init__.py
	touch $@

$(VENV)/oldest: $(VENV)/.installed-dev Makefile
	$(BIN)/pip install --no-deps --upgrade --target $@ triton==3.6.0 nvidia-cuda-nvrtc==13.0.88
	touch $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[dev]"
	touch $@ $(VENV)/.installed
