# Finds the torch in TILECONV_TORCH_DIR, or else that of Python_EXECUTABLE. Defines the target
# `torch_libraries`, TORCH_DIR, TORCH_VERSION and TORCH_CUDA_VERSION (empty for a CPU build).
#
# find_package(Torch) is of no use: with a CUDA build of torch, it is fatal without the toolkit.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/find_torch.py ${TILECONV_TORCH_DIR}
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
if(TILECONV_TORCH_DIR)
  # uv's files keep their dates, so Ninja would not notice an upgrade of torch by its headers.
  target_compile_definitions(torch_libraries INTERFACE TILECONV_TORCH_VERSION="${TORCH_VERSION}")
endif()
if(APPLE)
  set(CMAKE_BUILD_RPATH ${TORCH_DIR}/lib)  # For the C++ tests, which use torch's OpenMP.
endif()

# Each minor release has a folder of binaries, and _native.py picks one at import.
string(REGEX MATCH "^[0-9]+\\.[0-9]+" TORCH_MINOR ${TORCH_VERSION})
set(binaries_dir ${TILECONV_OUTPUT_DIR}/_binaries/torch${TORCH_MINOR})
file(GENERATE OUTPUT ${binaries_dir}/built_for_torch.txt CONTENT "${TORCH_VERSION}\n")

# Puts a binary in the package, where it finds its sibling and a torch that is installed beside it.
function(tileconv_place_in_package target)
  if(APPLE)
    # Linux takes a library that is loaded already by its name. macOS needs a path to libomp.
    set(paths @loader_path @loader_path/../../../torch/lib ${TORCH_DIR}/lib)
  else()
    set(paths $ORIGIN $ORIGIN/../../../torch/lib)
  endif()
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${binaries_dir}
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "${paths}")
endfunction()
