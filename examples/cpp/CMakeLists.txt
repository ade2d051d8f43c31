# docs/deployment.md has the commands that build and run these examples.
cmake_minimum_required(VERSION 3.24)
project(tileconv_examples LANGUAGES CXX)

set(TILECONV_LIBRARY "" CACHE FILEPATH "What `python -m tileconv --library` prints")
if(NOT EXISTS "${TILECONV_LIBRARY}")
  message(FATAL_ERROR "Pass -DTILECONV_LIBRARY=$(python -m tileconv --library)")
endif()
find_package(Torch REQUIRED)

foreach(example fine_tune serve)
  add_executable(${example} ${example}.cpp)
  target_compile_features(${example} PRIVATE cxx_std_20)
  # The library registers the operators as it loads. The program names none of its symbols, so the
  # linker must be told to keep it.
  target_link_options(${example} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>)
  target_link_libraries(${example} PRIVATE ${TORCH_LIBRARIES} ${TILECONV_LIBRARY})
endforeach()
