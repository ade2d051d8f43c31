#pragma once

#include <pybind11/pybind11.h>

namespace tileconv {

// Adds OperatorChain: calls of our private operators, one after the other, whose constant arguments
// have been converted once.
void bind_operator_chain(pybind11::module_& module);

}  // namespace tileconv
