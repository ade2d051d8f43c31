// Rewrites the input gradients that one correlation would do badly.
#pragma once

#include "cpu/plan/subproblem.h"

namespace tileconv::cpu {

// At least one, for the cost model to choose from. None has more subproblems than a small multiple
// of the weights.
std::vector<Rewrite> rewrites_of_input_gradient(const Subproblem& given);

}  // namespace tileconv::cpu
