# It goes without sanitizers: it is faster so, and fiber.cpp needs it.
add_library(cuda_emulator STATIC
  fiber.cpp
  machine.cpp
  matrix_instructions.cpp
  runtime.cpp
  traffic.cpp
)
# Ahead of csrc, so that its cuda/device.h is the one that kernels find.
target_include_directories(cuda_emulator BEFORE PUBLIC .)
target_link_libraries(cuda_emulator PUBLIC tileconv_core)

include(${PROJECT_SOURCE_DIR}/csrc/cuda/sources.cmake)
set(sources ${TILECONV_CUDA_SOURCES} ${shared_tests} ../test_emulator.cu ../test_traffic.cpp)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_executable(emulated_cuda_tests ${sources})
set(sanitizers -fsanitize=address,signed-integer-overflow,bounds -fno-sanitize-recover=all)
target_compile_options(emulated_cuda_tests PRIVATE -O1 -g1 ${sanitizers})
target_link_options(emulated_cuda_tests PRIVATE ${sanitizers})
target_link_libraries(emulated_cuda_tests PRIVATE cuda_emulator)
