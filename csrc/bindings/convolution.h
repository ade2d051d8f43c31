#pragma once

#include <pybind11/pybind11.h>

namespace tileconv {

// Adds the passes, the planner, the switch of `enable` and the shortcut for eager calls.
void bind_convolution(pybind11::module_& module);

}  // namespace tileconv
