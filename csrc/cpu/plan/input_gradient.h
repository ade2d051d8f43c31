// Rewrites the input gradients that one correlation would do badly.
#pragma once

#include "cpu/plan/subproblem.h"

namespace tileconv::cpu {

// It has no more subproblems than a small multiple of the weights.
Rewrite rewrite_input_gradient(const Subproblem& given);

}  // namespace tileconv::cpu
