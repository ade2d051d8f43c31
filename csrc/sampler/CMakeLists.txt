add_library(tileconv_sampler STATIC
  alias_stream.cpp
  class_stream.cpp
  race_stream.cpp
  repeat_stream.cpp
  stream.cpp
  weights.cpp
)
target_include_directories(tileconv_sampler PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_compile_features(tileconv_sampler PUBLIC cxx_std_20)
# The streams are a stored format, and a fused multiply-add would round them differently.
target_compile_options(tileconv_sampler PRIVATE -ffp-contract=off)
set_target_properties(tileconv_sampler PROPERTIES POSITION_INDEPENDENT_CODE ON)
