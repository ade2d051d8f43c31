# `pip install .` drives this file through setup.py. To build in place, without pip:
#
#   cmake -S . -B build/inplace -G Ninja -DPython_EXECUTABLE=$PWD/.venv/bin/python
#   cmake --build build/inplace        (`make build` does both; then use PYTHONPATH=python)
#
# With -DTILECONV_TORCH=OFF, only the folders that are free of torch and Python are built.
cmake_minimum_required(VERSION 3.24)
if(CMAKE_HOST_WIN32)
  message(FATAL_ERROR "tileconv does not build on Windows. Build it in WSL, as on Linux.")
endif()
project(tileconv LANGUAGES CXX)

option(TILECONV_TORCH "Build the operator library and the Python module" ON)
set(TILECONV_OUTPUT_DIR ${PROJECT_SOURCE_DIR}/python/tileconv
    CACHE PATH "The package folder that receives the binaries")
set(TILECONV_TORCH_DIR "" CACHE PATH "The folder of the torch to build for, if not Python's own")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Never add -ffast-math or -march=native: results must repeat, and a wheel must run anywhere.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(TILECONV_TORCH)
  include(cmake/torch.cmake)
  include(cmake/cuda.cmake)
endif()
include(cmake/openmp.cmake)

add_subdirectory(csrc/core)
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/sampler)
if(TILECONV_HAS_CUDA)
  add_subdirectory(csrc/cuda)
endif()

if(TILECONV_TORCH)
  add_subdirectory(csrc/aten)
  add_subdirectory(csrc/bindings)
endif()
if(EXISTS ${PROJECT_SOURCE_DIR}/tests/cpp)  # An sdist has no tests.
  add_subdirectory(tests/cpp EXCLUDE_FROM_ALL)
  add_subdirectory(tests/cuda EXCLUDE_FROM_ALL)
endif()
