# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# There is a worker for each core, so more threads would only wait for each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow lint docs suites verdicts surface torch peers

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

lint: $(VENV)/.has-lint torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-core
	$(BIN)/python docs/generate.py

suites: $(VENV)/.has-core
	$(BIN)/python -m kernelproof.plan.search.draw_suites

verdicts: $(VENV)/.has-core
	OMP_NUM_THREADS=1 $(BIN)/python tests/verify/record_verdicts.py

surface: $(VENV)/.has-test
	$(BIN)/python tests/surface.py >> tests/released/surface.txt

# torch and Triton are large, so `make test` does not install them. Tests that need them skip until they are there.
torch: $(VENV)/.has-torch

# Likewise mmasim, whose models of matrix units test the bounds, and IREE, which an example uses.
peers: torch $(VENV)/.has-peers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-torch: | $(BIN)/python
	$(BIN)/python -m pip install -q torch==2.13.0 'triton>=3.6; sys_platform == "linux"'
	@touch $@

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
