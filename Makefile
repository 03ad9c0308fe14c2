# Each target sets up what it needs in $(VENV). ARGS goes to the command that the target runs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: train test test-devices test-slow test-peers lint benchmark

train: $(VENV)/.has-plot
	$(BIN)/python -m train $(ARGS)

test: $(VENV)/.has-test
	JAX_PLATFORMS=cpu $(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-devices: $(VENV)/.has-test
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 $(PYTEST) tests/devices $(ARGS)

test-slow: $(VENV)/.has-test
	JAX_PLATFORMS=cpu $(PYTEST) tests/slow $(ARGS)

test-peers: $(VENV)/.has-test $(VENV)/.has-peers
	JAX_PLATFORMS=cpu $(PYTEST) tests/peers $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra. Installing also builds the C++ kernel.
$(VENV)/.has-%: pyproject.toml setup.py $(wildcard jattn/_backends/native/src/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
