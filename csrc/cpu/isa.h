// Picks the leaf kernels for this host.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace tileconv::cpu {

// `isa` is one of available_isas(), or empty for the default.
const Kernels& kernels_for(const std::string& isa, DType dtype);

}  // namespace tileconv::cpu
