#pragma once

#include <pybind11/pybind11.h>

namespace tileconv {

// Adds the streams of csrc/sampler to the module.
void bind_samplers(pybind11::module_& module);

}  // namespace tileconv
