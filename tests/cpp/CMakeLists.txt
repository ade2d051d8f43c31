# Tests of the C++ that is free of torch. Configure the project with -DTILECONV_TORCH=OFF.
add_executable(cpu_differential cpu_differential.cpp)
target_link_libraries(cpu_differential PRIVATE tileconv_cpu)

find_package(Threads REQUIRED)
add_executable(sampler_streams sampler_streams.cpp)
target_link_libraries(sampler_streams PRIVATE tileconv_sampler Threads::Threads)
add_test(NAME sampler_streams COMMAND sampler_streams)
