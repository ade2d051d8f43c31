# Sets TILECONV_HAS_CUDA, and then enables the language. find_cuda.py holds the rules.
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/find_cuda.py ${TORCH_CUDA_VERSION}
  OUTPUT_VARIABLE choice COMMAND_ERROR_IS_FATAL ANY)
string(JSON nvcc GET "${choice}" nvcc)
string(JSON warning GET "${choice}" warning)
if(warning)
  message(WARNING "${warning}")
endif()

set(TILECONV_HAS_CUDA OFF)
if(nvcc)
  set(TILECONV_HAS_CUDA ON)
  string(JSON CMAKE_CUDA_ARCHITECTURES GET "${choice}" architectures)
  message(STATUS "Building CUDA kernels with ${nvcc} for ${CMAKE_CUDA_ARCHITECTURES}. "
                 "TILECONV_CUDA=0 leaves them out")
  set(CMAKE_CUDA_COMPILER ${nvcc})
  if(NOT DEFINED ENV{CUDAHOSTCXX})
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  # The nvcc of NVIDIA's wheels looks for its runtime in lib64, but they put it in lib.
  cmake_path(GET nvcc PARENT_PATH bin)
  if(EXISTS ${bin}/../lib/libcudart_static.a)
    string(APPEND CMAKE_CUDA_FLAGS " -L\"${bin}/../lib\"")
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # So the library loads wherever torch does, whichever runtime that brings, if any.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
endif()
