# Tests of the C++ that is free of torch. The Makefile builds and runs them in several ways.
add_executable(cpu_differential cpu_differential.cpp)
target_link_libraries(cpu_differential PRIVATE tileconv_cpu)

add_executable(norm_differential norm_differential.cpp)
target_link_libraries(norm_differential PRIVATE tileconv_cpu)

add_executable(pool_differential pool_differential.cpp)
target_link_libraries(pool_differential PRIVATE tileconv_cpu)

add_executable(frozen_differential frozen_differential.cpp)
target_link_libraries(frozen_differential PRIVATE tileconv_cpu)

add_executable(cpu_parts cpu_parts.cpp)
target_link_libraries(cpu_parts PRIVATE tileconv_cpu)
target_compile_options(cpu_parts PRIVATE -Wno-psabi)  # It passes vectors wider than the target has.

find_package(Threads REQUIRED)
add_executable(sampler_streams sampler_streams.cpp)
target_link_libraries(sampler_streams PRIVATE tileconv_sampler Threads::Threads)
