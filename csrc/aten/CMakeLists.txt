# The operator library. It is free of Python, so that a C++ program can load it.
add_library(tileconv SHARED
  autocast.cpp
  autograd.cpp
  backend.cpp
  complex.cpp
  formats.cpp
  geometry.cpp
  gpu_default.cpp
  hand_over.cpp
  observation.cpp
  operators.cpp
  passes.cpp
  rehearsal.cpp
  results.cpp
  take_over.cpp
)
target_link_libraries(tileconv PUBLIC tileconv_core torch_libraries PRIVATE tileconv_cpu)
if(TILECONV_HAS_CUDA)
  target_sources(tileconv PRIVATE cuda_backend.cpp)
  target_compile_definitions(tileconv PRIVATE TILECONV_HAS_CUDA)
  target_link_libraries(tileconv PRIVATE tileconv_cuda)
endif()
# ATen's headers take far longer to compile than these files do, so read them once.
set_target_properties(tileconv PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# The operators that tileconv.compile calls. Files whose names begin with the same word are
# compiled together, and so are those that all of them share.
file(GLOB fused_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} fused/*.cpp)
add_library(tileconv_fused OBJECT ${fused_sources})
target_link_libraries(tileconv_fused PRIVATE tileconv_core torch_libraries)
set_target_properties(tileconv_fused PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source ${fused_sources})
  string(REGEX REPLACE "fused/([a-z]+).*" "\\1" group ${source})
  if(group MATCHES "expressions|operation|tensors")
    set(group shared)
  endif()
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
target_link_libraries(tileconv PRIVATE tileconv_fused)

tileconv_place_in_package(tileconv)
