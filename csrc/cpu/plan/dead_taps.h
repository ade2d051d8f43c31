// A kernel that is larger than its map has taps that meet only padding. They add nothing to a
// result, and their own gradient is zero.
#pragma once

#include "cpu/plan/subproblem.h"

namespace tileconv::cpu {

// Cuts such taps off both ends of the kernel, along one axis. One tap always stays.
void drop_dead_taps(Subproblem& sub, int a);

}  // namespace tileconv::cpu
