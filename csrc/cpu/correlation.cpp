#include "cpu/correlation.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace tileconv::cpu {
namespace {

// Channels to stage together: whole positions where the tensors allow, since memory is fastest in
// order, and otherwise enough planes to spread the cost of a copy's set-up.
constexpr Index kInterleavedChannels = 256;
constexpr Index kPlanarChannels = 8;
// A fair box is this many times as long as its halo.
constexpr Index kLengthsOfHalo = 3;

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

Correlation forward_correlation(const Problem& problem, const Operands& operands) {
  Correlation result{.input = x_view(problem, operands.x),
                     .weights = weight_view(problem, operands.w),
                     .output = y_view(problem, operands.y),
                     .bias = bias_view(problem.groups, problem.out_channels, operands.bias)};
  for (int a = 0; a < kAxes; ++a) {
    result.axes[a] = phased_axis({{.axis = problem.axes[a], .tap_step = 1}});
  }
  return result;
}

Correlation input_gradient_correlation(const Problem& problem, const Operands& operands) {
  Correlation result{.input = y_view(problem, operands.y),
                     .weights = weight_view(problem, operands.w).transposed(),
                     .output = x_view(problem, operands.x),
                     .bias = bias_view(problem.groups, problem.in_channels, operands.bias)};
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
  }
  return result;
}

Blocking input_blocking(Lanes lanes, Index vector, const View& input) {
  if (lanes != Lanes::channels) return blocking_for(lanes, vector);
  return {.lanes = input.channels_last() ? std::clamp<Index>(input.channels, 1, vector) : 1};
}

Index groups_together(const Correlation& correlation, Blocking blocking, Index budget) {
  const View& input = correlation.input;
  const View& output = correlation.output;
  double positions = 2;  // Of a fair box, in both tiles.
  for (const PhasedAxis& axis : correlation.axes) {
    const Index fair = std::min(axis.length() * axis.stride(), kLengthsOfHalo * axis.span);
    positions *= static_cast<double>(std::max<Index>(1, fair + axis.span));
  }
  const bool interleaved = input.channels_last() || output.channels_last();
  const Index channels = std::min(interleaved ? kInterleavedChannels : kPlanarChannels,
                                  static_cast<Index>(static_cast<double>(budget) / positions));
  return Split(output.groups, blocking.group_unit(),
               channels / std::max(input.channels, output.channels))
      .largest();
}

}  // namespace tileconv::cpu
