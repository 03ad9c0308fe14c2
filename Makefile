# Each target sets up what it needs in $(VENV). ARGS goes to the command that the target runs,
# and PINS, such as jax==0.11.2, to pip. CONTRIBUTING.md lists the targets.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
PYTEST := JAX_PLATFORMS=cpu $(BIN)/python -m pytest -q
ON_ALL_CORES := -n auto --maxprocesses 8 --dist worksteal
KERNEL_SOURCES := setup.py $(wildcard jattn/_backends/native/src/*)
TOOLS := .venv-tools/bin
BUILD := JATTN_REQUIRE_NATIVE=1 $(TOOLS)/uv build --quiet --python $(TOOLS)/python

.PHONY: train benchmark lint lint-web wheel test test-devices test-slow test-peers test-browser \
	test-compiled test-install test-clang test-sanitized test-neon

train: $(VENV)/.has-plot
	$(BIN)/python -m train $(ARGS)

benchmark: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-web:
	npx --yes @biomejs/biome@2.6.12 lint --error-on-warnings $$(git ls-files '*.js' '*.css')

test: $(VENV)/.has-test
	$(PYTEST) $(ON_ALL_CORES) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow $(ARGS)
	$(PYTEST) tests/slow $(ARGS)

test-devices: $(VENV)/.has-test
	$(PYTEST) tests/devices $(ARGS)

test-peers test-browser: test-%: $(VENV)/.has-test $(VENV)/.has-%
	$(PYTEST) tests/$* $(ARGS)

test-compiled: $(VENV)/.compiles-for-gpus
	$(PYTEST) tests/compiled $(ARGS)

test-install: $(VENV)/.has-test dist/.built
	$(PYTEST) tests/install $(ARGS)

# Environments

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# With WHEEL, jattn is installed from that file, and nothing is compiled.
$(VENV)/.installed: pyproject.toml $(KERNEL_SOURCES) $(WHEEL) | $(BIN)/python
	@echo "Installing jattn$(if $(WHEEL),., and compiling its C++ kernel. This takes about two minutes.)"
	$(INSTALL) $(or $(WHEEL),--editable .) $(PINS)
	@touch $@

# One stamp for each extra. `jattn` is the package installed above, so it is not built again.
$(VENV)/.has-%: $(VENV)/.installed
	$(INSTALL) "$(or $(WHEEL),jattn)[$*]" $(PINS)
	@touch $@

# Enough to compile for a GPU: no driver, cuDNN or cuBLAS. A new JAX can come before its CUDA
# plugin, so the plugin is installed first, and JAX is then given its version.
PLUGIN_VERSION := import importlib.metadata as m; print(m.version("jax-cuda13-plugin"))
$(VENV)/.compiles-for-gpus: $(VENV)/.has-test
	$(INSTALL) nvidia-cuda-nvcc jax-cuda13-plugin $(subst jax==,jax-cuda13-plugin==,$(PINS))
	$(INSTALL) "jax[cuda13-local]==$$($(BIN)/python -c '$(PLUGIN_VERSION)')" $(PINS)
	@touch $@

$(TOOLS)/uv:
	$(PYTHON) -m venv .venv-tools
	$(TOOLS)/python -m pip install --quiet --no-compile uv auditwheel patchelf

# The sdist, and a manylinux wheel built from it

wheel: dist/.built

dist/.built: pyproject.toml $(KERNEL_SOURCES) $(shell git ls-files 'jattn*' train configs) | $(TOOLS)/uv
	rm -rf dist
	JATTN_CXXFLAGS="$(WARNINGS)" $(BUILD) --out-dir dist
	PATH="$(abspath $(TOOLS)):$$PATH" auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl
	@touch $@

# The kernel's tests on other builds of it

KERNEL_TESTS := -k native
WARNINGS := -Wall -Wextra -Werror
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
build_clang := CC=clang CXX=clang++ JATTN_CXXFLAGS="$(WARNINGS)"
build_sanitized := CC=gcc CXX=g++ JATTN_CXXFLAGS="$(SANITIZERS)"
build_neon := CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ JATTN_CXXFLAGS="$(WARNINGS)"
WITH_THAT_BUILD = JATTN_REQUIRE_NATIVE=1 JATTN_LIBRARY=$(abspath $<)

build/%/libjattn.so: $(KERNEL_SOURCES) | $(TOOLS)/uv
	rm -rf $(@D)
	$(build_$*) $(BUILD) --wheel --out-dir $(@D)
	$(TOOLS)/python -m zipfile --extract $(@D)/*.whl $(@D)
	cp $(@D)/jattn/_backends/native/libjattn.so $@

test-clang: build/clang/libjattn.so $(VENV)/.has-test
	$(WITH_THAT_BUILD) $(PYTEST) $(KERNEL_TESTS) $(ARGS)

# Python was not built with the sanitizer, so its runtime is preloaded, and libstdc++ with it for
# exceptions. Python does not free everything at exit, so leaks are not checked.
test-sanitized: build/sanitized/libjattn.so $(VENV)/.has-test
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(WITH_THAT_BUILD) $(PYTEST) --capture=sys $(KERNEL_TESTS) $(ARGS)

test-neon: build/neon/libjattn.so build/arm64/.ready
	$(WITH_THAT_BUILD) JAX_PLATFORMS=cpu PYTHONDONTWRITEBYTECODE= PYTHONPATH=build/arm64/site-packages \
	qemu-aarch64 -cpu neoverse-n1 -L build/arm64 build/arm64/usr/bin/python3 \
	-m pytest -q $(or $(ARGS),tests/backends/native)

build/arm64/.ready: pyproject.toml | $(TOOLS)/uv
	UV=$(TOOLS)/uv .ci/fetch-arm64-python $(@D)
	@touch $@
