# Each target sets up what it needs under build/. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := $(CURDIR)/build/venv/bin
NATIVE := CMakeLists.txt $(wildcard cc/*/*.* cc/*/*/*.*)
PYTEST := JAX_COMPILATION_CACHE_DIR=$(CURDIR)/build/jax-cache $(BIN)/python -m pytest --numprocesses=auto

.PHONY: test test-cuda test-avx512 demo bench lint gpu-check gpu-peers

test: build/has-test
	$(PYTEST) --ignore=tests/cuda --ignore=tests/avx512 $(ARGS)

# The emulator, the machine code and the H100 compilation. Needs nvcc, but no GPU.
test-cuda: build/has-test build/has-cuda-test
	PATH="$(BIN):$$PATH" cmake -S . -B build/tests -G Ninja -DJAXLP_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/cmake --build build/tests
	JAX_PLATFORMS=cpu $(PYTEST) tests/cuda $(ARGS)

# The AVX-512 kernels with their instructions emulated. Needs any x86-64 CPU, and no nvcc.
test-avx512: build/has-avx512-test
	JAXLP_CUDA=off PATH="$(BIN):$$PATH" cmake -S . -B build/avx512 -G Ninja -DJAXLP_EMULATE_AVX512=ON -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/cmake --build build/avx512
	JAX_PLATFORMS=cpu JAXLP_TEST_EMULATOR=$(CURDIR)/build/avx512/_cpu.so $(PYTEST) tests/avx512 $(ARGS)

demo: build/has-demo
	$(BIN)/python -m examples.demo $(ARGS)

bench: build/has-bench
	PYTHONPATH=build/gpu-peers $(BIN)/python -m bench $(ARGS)

lint: build/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	git ls-files -z '*.h' '*.cc' '*.cu' | xargs -0 $(BIN)/clang-format --dry-run --Werror

# Offline, with the packages that the GPU host already has. Each call goes on where the last ended.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(ARGS)

# Needs the network. Take build/gpu-peers to an offline GPU host with the rest of the folder.
gpu-peers:
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --no-compile --target build/gpu-peers liger-kernel==0.8.7

$(BIN)/python:
	$(PYTHON) -m venv build/venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'

# The compiled modules go beside the Python sources, which then run in place.
build/has-kernels: $(NATIVE) pyproject.toml | $(BIN)/python
	rm -rf build/wheel jaxlp/*.so
	$(BIN)/pip wheel --no-deps --wheel-dir build/wheel .
	$(BIN)/pip install --quiet build/wheel/*.whl
	$(BIN)/pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	cp build/venv/lib/*/site-packages/jaxlp/*.so jaxlp/
	touch $@

# These tests bring their own module, so a change to a kernel need not rebuild the wheel.
build/has-avx512-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group avx512-test
	touch $@

.PRECIOUS: build/has-%
build/has-%: build/has-kernels
	$(BIN)/pip install --quiet --group $*
	touch $@
