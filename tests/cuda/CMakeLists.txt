# The CUDA kernels' own tests, free of torch. `emulated_cuda_tests` runs them on the host, and needs
# no nvcc. `cuda_tests` runs them on a GPU.
set(shared_tests
  main.cpp
  test_large_tensors.cpp
  test_lean_kernels.cpp
  test_planner.cpp
  test_primitives.cu
  test_random_passes.cpp
  trial.cpp
)
list(TRANSFORM shared_tests PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
include_directories(../cpp)

add_subdirectory(emulator)

if(TILECONV_HAS_CUDA)
  add_executable(cuda_tests ${shared_tests} gpu_runtime.cu)
  target_link_libraries(cuda_tests PRIVATE tileconv_cuda)
  add_executable(list_launches list_launches.cpp trial.cpp gpu_runtime.cu)
  target_link_libraries(list_launches PRIVATE tileconv_cuda)
endif()
