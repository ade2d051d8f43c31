include(sources.cmake)
add_library(tileconv_cuda STATIC ${TILECONV_CUDA_SOURCES} device.cu)
target_link_libraries(tileconv_cuda PUBLIC tileconv_core)
# It lets kernels call constexpr functions, such as Divisor's and std::array's.
target_compile_options(tileconv_cuda PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

option(TILECONV_REFUSE_SPILLS "Fail if a kernel keeps anything in local memory" OFF)
if(TILECONV_REFUSE_SPILLS)
  # Beside spills, that is where a register array goes whose index is not a constant.
  set(checks -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  target_compile_options(tileconv_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${checks}>")
endif()
