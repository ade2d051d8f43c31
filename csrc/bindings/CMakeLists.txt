execute_process(
  COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation would only slow the build.
pybind11_add_module(_C NO_EXTRAS
  module.cpp
)
target_link_libraries(_C PRIVATE tileconv_core)
tileconv_place_in_package(_C)

# Import compares this with the running torch before it loads either binary.
file(GENERATE OUTPUT ${TILECONV_OUTPUT_DIR}/built_for_torch.txt CONTENT "${TORCH_VERSION}\n")
