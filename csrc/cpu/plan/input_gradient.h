// Rewrites the input gradients that one correlation would do badly.
#pragma once

#include <vector>

#include "cpu/plan/subproblem.h"

namespace tileconv::cpu {

// Subproblems that may run side by side, since no two write the same element.
using Stage = std::vector<Subproblem>;

// Stages to run in order. They have no more subproblems than a small multiple of the weights.
std::vector<Stage> rewrite_input_gradient(const Problem& problem);

}  // namespace tileconv::cpu
