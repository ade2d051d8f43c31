#include "core/lowering.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tileconv {

Index phase_count(const Axis& axis) { return std::min(axis.stride, axis.input); }

AxisPhase axis_phase(const Axis& axis, Index phase) {
  AxisPhase result;
  result.axis = {
      .input = axis.output, .output = ceil_div(axis.input - phase, axis.stride), .kernel = 0};
  // Tap t reaches the phase when the stride divides phase + pad - t * dilation.
  const Index common = std::gcd(axis.stride, axis.dilation);
  const Index period = axis.stride / common;
  for (Index tap = axis.kernel - 1; tap >= std::max<Index>(0, axis.kernel - period); --tap) {
    const Index reach = tap * axis.dilation - axis.pad - phase;
    if (reach % axis.stride != 0) continue;
    result.axis.kernel = tap / period + 1;
    result.axis.pad = reach / axis.stride;
    result.first_tap = tap;
    if (result.axis.kernel > 1) {
      result.axis.dilation = axis.dilation / common;
      result.tap_step = -period;
    }
    break;
  }
  return result;
}

Index phase_count(const Problem& problem) {
  Index count = 1;
  for (const Axis& axis : problem.axes) count *= phase_count(axis);
  return count;
}

Phase input_gradient_phase(const Problem& problem, Index phase) {
  Phase result{.problem = problem};
  Problem& lowered = result.problem;
  std::swap(lowered.in_channels, lowered.out_channels);
  std::swap(lowered.x, lowered.y);
  std::swap(lowered.w.in, lowered.w.out);
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = problem.axes[a];
    const Index position = phase % phase_count(axis);
    phase /= phase_count(axis);
    const AxisPhase along = axis_phase(axis, position);
    lowered.axes[a] = along.axis;
    lowered.w.tap[a] *= along.tap_step;
    // A lone position has no use for a stride, whose product might overflow.
    if (along.axis.output > 1) lowered.y.space[a] *= axis.stride;
    result.weight_offset += along.first_tap * problem.w.tap[a];
    result.output_offset += position * problem.x.space[a];
  }
  return result;
}

}  // namespace tileconv
