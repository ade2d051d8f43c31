#pragma once

#include <pybind11/pybind11.h>

namespace tileconv {

// Adds what tests and benchmarks see of the CPU passes to the module.
void bind_observation(pybind11::module_& module);

}  // namespace tileconv
