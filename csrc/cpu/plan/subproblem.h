// A rewrite describes a pass as other problems on the same tensors. No data moves.
#pragma once

#include <vector>

#include "core/problem.h"

namespace tileconv::cpu {

// Which of x's channels a subproblem has: its channel i is first + i / repeats % count.
struct ChannelMap {
  Index first = 0, count = 1, repeats = 1;
};

struct Subproblem {
  Problem problem;
  Pass pass;  // A forward pass within an input gradient reads the original y, and writes x.
  ChannelMap channels;
  Index x_offset = 0, w_offset = 0;  // In elements, from the original tensors.
};

// Subproblems that may run side by side, since no two write the same element.
struct Rewrite {
  std::vector<Subproblem> subproblems;
  bool leaves_gaps = false;  // None writes some of the result, which must be filled first.
};

}  // namespace tileconv::cpu
