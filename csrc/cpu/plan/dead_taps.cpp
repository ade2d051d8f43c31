#include "cpu/plan/dead_taps.h"

#include <algorithm>

namespace tileconv::cpu {

void drop_dead_taps(Subproblem& sub, int a) {
  Axis& axis = sub.problem.axes[a];
  const Index lowest = ceil_div(axis.pad - (axis.output - 1) * axis.stride, axis.dilation);
  const Index highest = floor_div(axis.input - 1 + axis.pad, axis.dilation);
  const Index first = std::clamp<Index>(lowest, 0, axis.kernel - 1);
  axis.kernel = std::clamp(highest, first, axis.kernel - 1) - first + 1;
  axis.pad -= first * axis.dilation;
  if (axis.kernel == 1) axis.dilation = 1;
  sub.w_offset += first * sub.problem.w.tap[a];
}

}  // namespace tileconv::cpu
