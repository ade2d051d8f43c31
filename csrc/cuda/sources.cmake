# The emulator in tests/cuda builds these too, with its own stand-ins for device.h and device.cu.
set(TILECONV_CUDA_SOURCES
  convolution.cpp
  depthwise_correlate.cu
  depthwise_plan.cpp
  depthwise_reduce.cu
  gemm_correlate.cu
  gemm_plan.cpp
  gemm_reduce.cu
  masked_gemm.cu
  masked_gemm_plan.cpp
  merge.cu
  planner.cpp
  stencil_correlate.cu
  stencil_plan.cpp
  stencil_reduce.cu
)
list(TRANSFORM TILECONV_CUDA_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
