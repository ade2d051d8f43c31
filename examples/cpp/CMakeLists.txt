# docs/deployment.md has the commands that build and run this example.
cmake_minimum_required(VERSION 3.24)
project(fine_tune LANGUAGES CXX)

set(TILECONV_LIBRARY "" CACHE FILEPATH "What `python -m tileconv --library` prints")
if(NOT EXISTS "${TILECONV_LIBRARY}")
  message(FATAL_ERROR "Pass -DTILECONV_LIBRARY=$(python -m tileconv --library)")
endif()
find_package(Torch REQUIRED)

add_executable(fine_tune fine_tune.cpp)
target_compile_features(fine_tune PRIVATE cxx_std_20)
# The library registers the operators as it loads. The program names none of its symbols, so the
# linker must be told to keep it.
target_link_options(fine_tune PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>)
target_link_libraries(fine_tune PRIVATE ${TORCH_LIBRARIES} ${TILECONV_LIBRARY})
