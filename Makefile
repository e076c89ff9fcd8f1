# Each target sets up what it needs under build/, as docs/building.md describes.
# PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := $(CURDIR)/build/venv/bin
TOOLS := $(CURDIR)/build/tools/bin
# Each core has a process of tests, so more threads for NumPy would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 JAX_COMPILATION_CACHE_DIR=$(CURDIR)/build/jax-cache \
  $(BIN)/python -m pytest --numprocesses=auto
CUDA_PYTEST := JAX_PLATFORMS=cpu JAXLP_TEST_CUDA=$$(ls $(CURDIR)/build/cmake/every-card/_cuda*.so) $(PYTEST)

CMAKE := $(TOOLS)/cmake
CONFIGURE := $(CMAKE) -S . -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja \
  -DPython_EXECUTABLE=$(TOOLS)/python
ifeq ($(JAXLP_CUDA),pypi)
  COMPILERS := build/tools/has-nvcc build/cmake/for-pypi-nvcc
else
  COMPILERS := build/cmake/for-local-nvcc
endif

# The tests that repeat others: for every function, every layout or every instruction set.
MATRICES := operations and (transformations_test or long_rows_test or tools_test or sharding_test or traffic_test)
SAMPLE := test_eager or test_empty_batch or Persistent
EXHAUSTIVE := ($(MATRICES) and not ($(SAMPLE))) or EachInstructionSetTest or XlaProductsTest

.PHONY: test test-exhaustive test-cuda test-h100 test-avx512 demo bench docs lint
.PHONY: kernels every-card wheel gpu-check gpu-peers
.NOTPARALLEL: # The targets share one environment, and each uses every core.

test: build/has-test kernels
	$(PYTEST) --dist=worksteal --ignore=tests/cuda --ignore=tests/avx512 -k 'not ($(EXHAUSTIVE))' $(ARGS)

# The longest tests go first, so that no core is idle at the end.
test-exhaustive: build/has-test kernels
	$(PYTEST) --dist=worksteal tests/variants_test.py tests/operations -k '$(EXHAUSTIVE)' $(ARGS)

# The emulator, the machine code and the H100 compilation. Needs nvcc, but no GPU.
test-cuda: build/has-test build/has-cuda-test kernels every-card
	$(CONFIGURE) -B build/cmake/tests -DJAXLP_TESTS=ON
	$(CMAKE) --build build/cmake/tests
	$(CUDA_PYTEST) --dist=worksteal tests/cuda $(ARGS)

# The H100 compilation alone, which is the part that depends on the version of jax.
test-h100: build/has-test kernels every-card
	$(CUDA_PYTEST) --dist=worksteal tests/cuda/h100_*_test.py $(ARGS)

every-card: build/tools/has-cmake $(COMPILERS)
	CUDAARCHS= $(CONFIGURE) -B build/cmake/every-card -DCMAKE_BUILD_TYPE=Release -DJAXLP_NEEDS_CUDA=ON
	$(CMAKE) --build build/cmake/every-card --target _cuda

# The AVX-512 kernels with their instructions emulated. Needs any x86-64 CPU, and no nvcc.
test-avx512: build/has-test kernels
	$(CMAKE) --build build/cmake/local --target emulated
	JAX_PLATFORMS=cpu JAXLP_TEST_EMULATOR=$(CURDIR)/build/cmake/local/emulated/_cpu.so \
	  $(PYTEST) tests/avx512 $(ARGS)

demo: build/has-demo kernels
	$(BIN)/python -m examples.demo $(ARGS)

bench: build/has-bench kernels
	PYTHONPATH=build/gpu-peers $(BIN)/python -m bench $(ARGS)

docs: build/has-docs kernels
	$(BIN)/sphinx-build -W --keep-going docs build/docs

lint: build/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	git ls-files -z '*.h' '*.cc' '*.cu' | xargs -0 $(BIN)/clang-format --dry-run --Werror

# Compiles what has changed, for this machine's cards, and puts the modules beside the Python.
kernels: build/tools/has-cmake $(COMPILERS)
	$(CONFIGURE) -B build/cmake/local -DCMAKE_BUILD_TYPE=Release -DJAXLP_LOCAL=ON
	$(CMAKE) --build build/cmake/local
	$(CMAKE) --install build/cmake/local --prefix $(CURDIR)

# The build of `pip install`, for every card. auditwheel runs patchelf from the PATH.
wheel: build/has-wheel
	rm -rf build/wheel
	$(BIN)/pip wheel --no-deps --wheel-dir build/wheel --config-settings cmake.define.JAXLP_NEEDS_CUDA=ON .
	PATH="$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# Offline, with the packages that the GPU host already has. Each call goes on where the last ended.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(ARGS)

# Needs the network. Take build/gpu-peers to an offline GPU host with the rest of the folder.
gpu-peers:
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --no-compile --target build/gpu-peers liger-kernel==0.8.7

# This Python imports jaxlp from the checkout, in any folder.
$(BIN)/python:
	$(PYTHON) -m venv build/venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	cd build/venv/lib/python*/site-packages && echo "$(CURDIR)" >jaxlp.pth

build/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group $*
	touch $@

# The kernels take XLA's headers from the oldest jaxlib, whichever jax build/venv has.
$(TOOLS)/python: | $(BIN)/python
	$(BIN)/python -m venv --without-pip build/tools

build/tools/has-%: pyproject.toml | $(TOOLS)/python
	$(BIN)/pip --python $(TOOLS)/python install --quiet --no-deps --no-compile --group $*
	touch $@

# CMake cannot change the compiler of a folder that it has configured.
build/cmake/for-%:
	rm -rf build/cmake
	mkdir -p build/cmake
	touch $@
