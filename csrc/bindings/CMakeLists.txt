Python_add_library(_C MODULE WITH_SOABI
  bound_operator.cpp
  convolution.cpp
  module.cpp
  observation.cpp
  samplers.cpp
)
# pybind11's headers are the ones that torch ships. Tensors and exceptions cross between this
# module and torch's, which is only safe within one version of pybind11.
target_link_libraries(_C PRIVATE tileconv tileconv_sampler torch_python)
tileconv_place_in_package(_C)

# Import compares this with the running torch before it loads either binary.
file(GENERATE OUTPUT ${TILECONV_OUTPUT_DIR}/built_for_torch.txt CONTENT "${TORCH_VERSION}\n")
