# Tests of the C++ that is free of torch. Configure the project with -DTILECONV_TORCH=OFF.
add_executable(cpu_differential cpu_differential.cpp)
target_link_libraries(cpu_differential PRIVATE tileconv_cpu)
