# Each target sets up what it needs in $(VENV). ARGS goes to the command that the target runs,
# and PINS, such as jax==0.11.2, to pip.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: train test test-devices test-slow test-peers test-compiled test-browser lint benchmark

train: $(VENV)/.has-plot
	$(BIN)/python -m train $(ARGS)

test: $(VENV)/.has-test
	JAX_PLATFORMS=cpu $(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-devices: $(VENV)/.has-test
	$(PYTEST) tests/devices $(ARGS)

test-slow: $(VENV)/.has-test
	JAX_PLATFORMS=cpu $(PYTEST) tests/slow $(ARGS)

test-peers: $(VENV)/.has-test $(VENV)/.has-peers
	JAX_PLATFORMS=cpu $(PYTEST) tests/peers $(ARGS)

test-compiled: $(VENV)/.compiles-for-gpus
	JAX_PLATFORMS=cpu $(PYTEST) tests/compiled $(ARGS)

# Drives the `chromium` on PATH.
test-browser: $(VENV)/.has-test $(VENV)/.has-browser
	JAX_PLATFORMS=cpu $(PYTEST) tests/browser $(ARGS)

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
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	@touch $@

# Enough to compile for a GPU: no driver, cuDNN or cuBLAS. If the installed JAX has no CUDA plugin
# yet, pip goes back to the newest that has.
$(VENV)/.compiles-for-gpus: $(VENV)/.has-test
	$(BIN)/python -m pip install --quiet nvidia-cuda-nvcc "jax[cuda13-local]" $(PINS)
	@touch $@
