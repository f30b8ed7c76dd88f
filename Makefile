# `make demo` and `make test` install into .venv first. Set TORCH to choose a build of PyTorch.
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/foveate demo $(CLIPS) --out demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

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
