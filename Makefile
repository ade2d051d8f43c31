# Each target sets up what it needs in .venv. Pass flags as in `make bench ARGS=--help`.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/inplace
DEV := .venv/requirements-dev.installed

export PATH := $(VENV)/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

.PHONY: demo bench build test test-python test-cuda check-cuda test-install test-pretrained lint wheel clean

demo: build
	$(VENV)/bin/python examples/train.py $(ARGS)

bench: build
	$(VENV)/bin/python benchmarks/layers.py $(ARGS)

build: $(BUILD)/build.ninja | .venv/requirements.installed
	$(VENV)/bin/cmake --build $(BUILD)

# All that is quick.
test: test-python test-cuda

test-python: $(DEV) build
	$(VENV)/bin/python -m pytest $(ARGS)

# The CUDA kernels in a host emulator: it takes neither nvcc nor a GPU.
test-cuda: $(BUILD)/build.ninja
	$(VENV)/bin/cmake --build $(BUILD) --target emulated_cuda_tests
	$(BUILD)/tests/cuda/emulator/emulated_cuda_tests $(ARGS)

# nvcc builds the package and the GPU tests, and fails on a register spill. Then the package loads.
check-cuda: $(DEV)
	TORCH_CUDA_ARCH_LIST="7.5 8.0 9.0" $(VENV)/bin/python benchmarks/gpu.py build --strict

# The wheel in a new environment, and the C++ example.
test-install: wheel build
	$(VENV)/bin/python -m pytest tests/test_packaging.py -m slow -k "not git"

test-pretrained: .venv/requirements-pretrained.installed build
	$(VENV)/bin/python -m pytest tests/test_pretrained.py -m download $(ARGS)

# clang-tidy leaves out the C++ that includes torch, whose headers would take it minutes a file.
# It has no omp.h of its own, and borrows the compiler's.
lint: $(DEV) $(BUILD)/build.ninja
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	git ls-files '*.h' '*.cpp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	$(VENV)/bin/run-clang-tidy.py -quiet -p $(BUILD) \
	  -extra-arg=-idirafter$$($(CXX) -print-file-name=include) 'csrc/(core|cpu|cuda|sampler)/.*\.cpp'

# The wheel is built from the sdist, which shows that the sdist is whole.
wheel: $(DEV)
	rm -rf dist build/wheel
	$(VENV)/bin/python -m build --no-isolation --outdir build/wheel
	cmake/repair_wheel.sh build/wheel/*.whl dist
	cp build/wheel/*.tar.gz dist

clean:
	rm -rf build dist python/*.egg-info python/tileconv/*.so python/tileconv/built_for_torch.txt

$(BUILD)/build.ninja: | .venv/requirements.installed
	$(VENV)/bin/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(VENV)/bin/python

$(DEV): .venv/requirements.installed
.venv/requirements-pretrained.installed: $(DEV)

.venv/%.installed: %.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -r $<
	touch $@
