include(sources.cmake)
add_library(tileconv_cuda STATIC ${TILECONV_CUDA_SOURCES} device.cu)
target_link_libraries(tileconv_cuda PUBLIC tileconv_core)
# It lets kernels call constexpr functions, such as Divisor's and std::array's.
target_compile_options(tileconv_cuda PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

option(TILECONV_CUDA_STRICT "Fail on a register spill, and keep the PTX in csrc/cuda" OFF)
if(TILECONV_CUDA_STRICT)
  # Beside spills, local memory takes any register array whose index is not a constant.
  set(checks -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
             --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(tileconv_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${checks}>")
endif()
