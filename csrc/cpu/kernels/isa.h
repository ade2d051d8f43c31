// Picks the leaf kernels for this host.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

// The instruction sets that this build can run on this host, the best first.
std::vector<std::string> available_isas();
// The best one, or TILECONV_ISA. Throws std::invalid_argument if that isn't available.
const std::string& default_isa();

// The float32 FMA rate of the default instruction set on this many threads, in GFLOP/s.
double measure_fma_limit(int threads);

// `isa` is one of available_isas(), or empty for the default.
const Kernels& kernels_for(const std::string& isa, DType dtype);

}  // namespace tileconv::cpu
