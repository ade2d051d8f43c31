# Finds the torch of Python_EXECUTABLE. Defines the target `torch_libraries`, TORCH_DIR,
# TORCH_VERSION and TORCH_CUDA_VERSION (empty for a CPU build of torch).
#
# find_package(Torch) is of no use: with a CUDA build of torch, it is fatal without the toolkit.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/find_torch.py
  OUTPUT_VARIABLE facts OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(JSON TORCH_DIR GET "${facts}" folder)
string(JSON TORCH_VERSION GET "${facts}" version)
string(JSON TORCH_CUDA_VERSION GET "${facts}" cuda)
message(STATUS "Building for torch ${TORCH_VERSION} in ${TORCH_DIR}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_DIR}/version.py)

add_library(torch_libraries INTERFACE)
target_include_directories(torch_libraries SYSTEM INTERFACE ${TORCH_DIR}/include)
target_link_directories(torch_libraries INTERFACE ${TORCH_DIR}/lib)
target_link_libraries(torch_libraries INTERFACE torch_cpu c10)

# Puts a binary in the package, where it finds its sibling and an installed torch.
function(tileconv_place_in_package target)
  if(APPLE)
    set(origin @loader_path)
  else()
    set(origin $ORIGIN)
  endif()
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${TILECONV_OUTPUT_DIR}
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "${origin};${origin}/../torch/lib")
endfunction()
