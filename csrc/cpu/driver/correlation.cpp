#include "cpu/driver/correlation.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace tileconv::cpu {
namespace {

PhasedAxis phased_axis(std::vector<AxisPhase> phases) {
  PhasedAxis result{.phases = std::move(phases)};
  Index first = std::numeric_limits<Index>::max();
  Index last = std::numeric_limits<Index>::min();
  for (const AxisPhase& phase : result.phases) {
    if (phase.axis.kernel == 0) continue;
    result.taps += phase.axis.kernel;
    first = std::min(first, shift_of(phase.axis, 0));
    last = std::max(last, shift_of(phase.axis, phase.axis.kernel - 1));
  }
  if (result.taps > 0) result.span = last - first;
  const Axis& axis = result.phases[0].axis;
  result.residues = std::min(result.taps, axis.stride / std::gcd(axis.stride, axis.dilation));
  return result;
}

bool one_to_one(const Axis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
}

}  // namespace

bool Correlation::pointwise() const {
  return std::ranges::all_of(axes, [](const PhasedAxis& axis) {
    return axis.phase_count() == 1 && one_to_one(axis.phases[0].axis);
  });
}

Correlation forward_correlation(const Problem& problem) {
  Correlation result{.input = x_layout(problem, problem.x),
                     .weights = weight_layout(problem, problem.w),
                     .output = y_layout(problem),
                     .bias = bias_layout(problem, problem.out_channels)};
  for (int a = 0; a < kAxes; ++a) {
    result.axes[a] = phased_axis({{.axis = problem.axes[a], .tap_step = 1}});
  }
  return result;
}

Correlation input_gradient_correlation(const Problem& problem) {
  Correlation result{.input = y_layout(problem),
                     .weights = weight_layout(problem, problem.w).transposed(),
                     .output = x_layout(problem, problem.x),
                     .bias = bias_layout(problem, problem.in_channels)};
  for (int a = 0; a < kAxes; ++a) {
    std::vector<AxisPhase> phases(phase_count(problem.axes[a]));
    for (Index p = 0; p < std::ssize(phases); ++p) phases[p] = axis_phase(problem.axes[a], p);
    result.axes[a] = phased_axis(std::move(phases));
  }
  return result;
}

Problem simplified(const Problem& problem) {
  Problem result = problem;
  result.axes = {};
  int kept = kAxes;  // The outermost axis of the result so far.
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = problem.axes[a];
    if (one_to_one(axis) && axis.input == 1) continue;
    if (kept < kAxes && one_to_one(axis) && one_to_one(result.axes[kept])) {
      Axis& inner = result.axes[kept];
      if (problem.x.space[a] == result.x.space[kept] * inner.input &&
          problem.x_gradient.space[a] == result.x_gradient.space[kept] * inner.input &&
          problem.y.space[a] == result.y.space[kept] * inner.output) {
        inner.input = inner.output = inner.input * axis.input;
        continue;
      }
    }
    --kept;
    result.axes[kept] = axis;
    result.x.space[kept] = problem.x.space[a];
    result.y.space[kept] = problem.y.space[a];
    result.w.tap[kept] = problem.w.tap[a];
    result.x_gradient.space[kept] = problem.x_gradient.space[a];
    result.w_gradient.tap[kept] = problem.w_gradient.tap[a];
  }
  return result;
}

}  // namespace tileconv::cpu
