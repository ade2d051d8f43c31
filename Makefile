# Each target sets up what it needs in .venv. Pass flags as in `make bench ARGS=--help`.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/inplace
DEV := .venv/requirements-dev.installed
TOOLS := .venv/requirements-tools.installed
CASES ?= 5000
CLANG ?= clang++-19
# Further minor releases for `make wheel`, as in TORCH="2.12 2.14".
TORCH ?=
# The C++ tests ask for more threads than there are cores, and those should not spin.
RUN_CPP := OMP_WAIT_POLICY=passive
DIFFERENTIALS := cpu_differential norm_differential pool_differential frozen_differential
WITHOUT_TORCH := $(VENV)/bin/cmake -S . -G Ninja -DTILECONV_TORCH=OFF

export PATH := $(VENV)/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

.PHONY: demo bench build lint wheel clean
.PHONY: test test-python test-cpp test-cuda test-sanitized test-neon test-old-cpus
.PHONY: test-clang check-macos check-cuda test-install test-pretrained

demo: build
	$(VENV)/bin/python examples/train.py $(ARGS)

bench: build
	$(VENV)/bin/python benchmarks/layers.py $(ARGS)

build: $(BUILD)/build.ninja | .venv/requirements.installed
	$(VENV)/bin/cmake --build $(BUILD)

# All that is quick. pytest mostly uses one core, so the C++ tests run beside it, and report last.
test: $(DEV) $(TOOLS) build
	$(RUN_CPP) $(MAKE) -j2 --old-file=build test-python build/cpp_tests.log
	cat build/cpp_tests.log

# The CUDA emulator's fibers need Linux.
.PHONY: build/cpp_tests.log
build/cpp_tests.log:
	$(MAKE) -j1 test-cpp $(if $(filter Linux,$(shell uname)),test-cuda) >$@ 2>&1 || { cat $@; false; }

test-python: $(DEV) $(TOOLS) build
	$(VENV)/bin/python -m pytest $(ARGS)

# The CPU kernels against a plain loop, on CASES seeded cases, their parts, and the samplers' streams.
test-cpp: $(BUILD)/build.ninja
	$(VENV)/bin/cmake --build $(BUILD) --target $(DIFFERENTIALS) cpu_parts sampler_streams
	$(RUN_CPP) $(BUILD)/tests/cpp/cpu_differential $(CASES)
	$(RUN_CPP) $(BUILD)/tests/cpp/norm_differential 1000
	$(RUN_CPP) $(BUILD)/tests/cpp/pool_differential 1500
	$(RUN_CPP) $(BUILD)/tests/cpp/frozen_differential 1500
	$(BUILD)/tests/cpp/cpu_parts
	$(BUILD)/tests/cpp/sampler_streams

# The same under ASan and UBSan. On a host without AVX-512, the portable vectors have that width.
# The unrolled leaf kernels compile three times as fast if ASan alone checks their pointers, by calls.
LEAF_SANITIZERS := -fno-sanitize=null,nonnull-attribute,alignment,object-size,pointer-overflow,vptr
test-sanitized: | .venv/requirements.installed
	$(WITHOUT_TORCH) -B build/sanitized -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
	  -DTILECONV_LEAF_FLAGS="$(LEAF_SANITIZERS);--param=asan-instrumentation-with-call-threshold=0" \
	  -DTILECONV_PORTABLE512=$$(grep -qs avx512vl /proc/cpuinfo && echo OFF || echo ON)
	$(VENV)/bin/cmake --build build/sanitized --target $(DIFFERENTIALS) cpu_parts sampler_streams
	$(RUN_CPP) build/sanitized/tests/cpp/cpu_differential 2000 1000000
	$(RUN_CPP) build/sanitized/tests/cpp/norm_differential 200 1000000
	$(RUN_CPP) build/sanitized/tests/cpp/pool_differential 300 1000000
	$(RUN_CPP) build/sanitized/tests/cpp/frozen_differential 300 1000000
	build/sanitized/tests/cpp/cpu_parts
	build/sanitized/tests/cpp/sampler_streams

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-neon: | .venv/requirements.installed
	$(WITHOUT_TORCH) -B build/neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1
	$(VENV)/bin/cmake --build build/neon --target $(DIFFERENTIALS)
	$(RUN_CPP) qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/tests/cpp/cpu_differential 500 2000000
	$(RUN_CPP) qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/tests/cpp/norm_differential 100 2000000
	$(RUN_CPP) qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/tests/cpp/pool_differential 100 2000000
	$(RUN_CPP) qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/tests/cpp/frozen_differential 100 2000000

# The whole package built by clang, and a sample of the tests. -O1 halves the time of the build.
test-clang: $(DEV)
	$(VENV)/bin/cmake -S . -B build/clang -G Ninja -DCMAKE_CXX_COMPILER=$(CLANG) \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 -DPython_EXECUTABLE=$(VENV)/bin/python \
	  -DTILECONV_OUTPUT_DIR=$(CURDIR)/build/clang/site/tileconv
	$(VENV)/bin/cmake --build build/clang --target all $(DIFFERENTIALS)
	$(RUN_CPP) build/clang/tests/cpp/cpu_differential 1000 5000000
	$(RUN_CPP) build/clang/tests/cpp/norm_differential 300 5000000
	$(RUN_CPP) build/clang/tests/cpp/pool_differential 300 5000000
	$(RUN_CPP) build/clang/tests/cpp/frozen_differential 300 5000000
	tar -c -C python --exclude _binaries tileconv | tar -x -C build/clang/site
	$(VENV)/bin/python -m pytest -o "pythonpath=build/clang/site tests" -o cache_dir=build/clang/cache \
	  tests/test_openmp.py tests/test_cpu_runtime.py tests/test_enable.py tests/released \
	  tests/samplers/test_golden.py

# Compiles and links the package for macOS, against torch's wheel for it. Needs Debian's llvm-19.
# Nothing runs the result, so it is not optimized, and Zig must then be told not to sanitize it.
check-macos: .venv/requirements-macos-cross.installed | .venv/requirements.installed
	test -d build/macos/torch || $(VENV)/bin/pip install --no-deps --no-compile --target build/macos \
	  --platform macosx_14_0_arm64 $$(grep ^torch== requirements.txt)
	$(VENV)/bin/cmake -S . -B build/macos -G Ninja --toolchain cmake/macos_cross.cmake \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-fno-sanitize=undefined \
	  -DPython_EXECUTABLE=$(VENV)/bin/python -DTILECONV_TORCH_DIR=$(CURDIR)/build/macos/torch \
	  -DTILECONV_OUTPUT_DIR=$(CURDIR)/build/macos/site/tileconv
	$(VENV)/bin/cmake --build build/macos --target all $(DIFFERENTIALS) cpu_parts sampler_streams
	llvm-otool-19 -L build/macos/site/tileconv/_binaries/*/libtileconv.dylib | grep @rpath/libomp.dylib

# qemu plays a CPU without AVX and one without AVX-512, and stops at an instruction that they lack.
test-old-cpus: $(BUILD)/build.ninja
	$(VENV)/bin/cmake --build $(BUILD) --target $(DIFFERENTIALS)
	$(RUN_CPP) qemu-x86_64 -cpu Nehalem $(BUILD)/tests/cpp/cpu_differential 150 3000000
	$(RUN_CPP) qemu-x86_64 -cpu Nehalem $(BUILD)/tests/cpp/norm_differential 40 3000000
	$(RUN_CPP) qemu-x86_64 -cpu Nehalem $(BUILD)/tests/cpp/pool_differential 40 3000000
	$(RUN_CPP) qemu-x86_64 -cpu Nehalem $(BUILD)/tests/cpp/frozen_differential 40 3000000
	$(RUN_CPP) READABLE_END_GUARD=1 qemu-x86_64 -cpu max,-avx512f \
	  $(BUILD)/tests/cpp/cpu_differential 150 4000000
	$(RUN_CPP) READABLE_END_GUARD=1 qemu-x86_64 -cpu max,-avx512f \
	  $(BUILD)/tests/cpp/norm_differential 40 4000000
	$(RUN_CPP) READABLE_END_GUARD=1 qemu-x86_64 -cpu max,-avx512f \
	  $(BUILD)/tests/cpp/pool_differential 40 4000000

# The CUDA kernels in a host emulator: it takes neither nvcc nor a GPU.
test-cuda: $(BUILD)/build.ninja
	$(VENV)/bin/cmake --build $(BUILD) --target emulated_cuda_tests
	$(BUILD)/tests/cuda/emulator/emulated_cuda_tests $(ARGS)

# nvcc builds the package and the GPU tests, and fails on a register spill, or on too many
# instructions in the layers that it counts. Then the package loads.
check-cuda: $(DEV) .venv/requirements-cuda.installed
	TORCH_CUDA_ARCH_LIST="7.5 8.0 9.0" $(VENV)/bin/python benchmarks/gpu.py build --strict

# The wheel in a new environment, the C++ example, and each way of installing with pip and uv.
test-install: wheel build
	$(VENV)/bin/python -m pytest tests/test_packaging.py tests/test_installers.py -m slow \
	  -k "not test_install_from_git"

test-pretrained: $(DEV) build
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

# The wheel is built from the sdist, which shows that the sdist is whole. It is unpacked in this tree,
# where ccache can tell that the sources are the same.
wheel: $(DEV)
	rm -rf dist build/wheel
	mkdir -p build/tmp
	cmake/fetch_torch.sh build/torch $(TORCH)
	TILECONV_TORCH_DIRS="$$(printf '%s:' $(TORCH:%="$(CURDIR)/build/torch/%/torch"))$$TILECONV_TORCH_DIRS" \
	  TMPDIR=$(CURDIR)/build/tmp $(VENV)/bin/python -m build --no-isolation --outdir build/wheel
	cmake/repair_wheel.sh build/wheel/*.whl dist
	cp build/wheel/*.tar.gz dist

clean:
	rm -rf build dist python/*.egg-info python/tileconv/_binaries python/tileconv/*.so

$(BUILD)/build.ninja: | .venv/requirements.installed
	$(VENV)/bin/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(VENV)/bin/python

$(DEV): .venv/requirements.installed

$(TOOLS): requirements-tools.txt | .venv/requirements.installed
	rm -rf $(VENV)/tools
	$(VENV)/bin/pip install --no-deps --target $(VENV)/tools -r $<
	touch $@

.venv/%.installed: %.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -r $<
	touch $@
