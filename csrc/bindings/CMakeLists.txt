Python_add_library(_C MODULE WITH_SOABI
  convolution.cpp
  module.cpp
  observation.cpp
  operator_chain.cpp
  samplers.cpp
)
# pybind11's headers are the ones that torch ships. Tensors and exceptions cross between this
# module and torch's, which is only safe within one version of pybind11.
target_link_libraries(_C PRIVATE tileconv tileconv_sampler torch_python)
set_target_properties(_C PROPERTIES UNITY_BUILD ON)  # To read the headers once.
tileconv_place_in_package(_C)
