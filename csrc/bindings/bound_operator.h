#pragma once

#include <pybind11/pybind11.h>

namespace tileconv {

// Adds BoundOperator: an operator whose constant arguments have been converted once. Converting
// them in each call takes as long as a small layer does.
void bind_bound_operator(pybind11::module_& module);

}  // namespace tileconv
