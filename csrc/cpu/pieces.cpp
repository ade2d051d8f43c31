#include "cpu/pieces.h"

#include <algorithm>

#include "cpu/split.h"

namespace tileconv::cpu {
namespace {

// A tile holds every phase of its positions, and with more, one position would outgrow L2.
constexpr Index kMostPhases = 2048;
// Shorter segments would be all set-up, and fewer would save nothing.
constexpr Index kShortestSegment = 4;
constexpr Index kLeastSegments = 3;

// Phases of fewer channels can't fill a register tile.
constexpr Index kThinChannels = 8;

// Makes channels of an axis's phases, if they have the same taps and interleave with the channels
// alike, and without gaps, in x and in w.
void fold_into_channels(Problem& p, int a) {
  Axis& axis = p.axes[a];
  const Index phases = axis.output == 1 ? axis.kernel : axis.stride;
  const bool wanted = phases > 1 && (axis.output == 1 || p.in_channels < kThinChannels);
  if (!wanted || axis.dilation != 1) return;
  if (axis.input % phases != 0 || axis.kernel % phases != 0 || axis.pad % phases != 0) return;
  const bool alone = p.in_channels == 1;
  const bool phases_inside = (p.x.channel == p.x.space[a] * phases || (alone && p.groups == 1)) &&
                             (p.w.in == p.w.tap[a] * phases || alone);
  const bool channels_inside = p.groups == 1 && p.x.space[a] == p.x.channel * p.in_channels &&
                               p.w.tap[a] == p.w.in * p.in_channels;
  if (phases_inside) {
    p.x.channel = p.x.space[a];
    p.w.in = p.w.tap[a];
  } else if (!channels_inside) {
    return;
  }
  p.in_channels *= phases;
  p.x.space[a] *= phases;
  p.w.tap[a] *= phases;
  axis = {axis.input / phases, axis.output, axis.kernel / phases, 1, 1, axis.pad / phases};
}

}  // namespace

Problem with_fewer_taps(Problem problem, bool has_bias) {
  // Planar tensors fold from the outermost axis inwards, and interleaved ones the other way.
  for (const int a : {0, 1, 2, 1, 0}) {
    if (!has_bias) fold_into_channels(problem, a);
  }
  for (Axis& axis : problem.axes) {
    // The stride is free, since no second output follows. This one keeps the next ones off the
    // input.
    if (axis.output != 1 || axis.kernel == 1) continue;
    axis.stride = std::max((axis.kernel - 1) * axis.dilation + 1, axis.input + std::abs(axis.pad));
  }
  return problem;
}

Pieces::Pieces(const Problem& problem)
    : problem_(problem), by_phase_(phase_count(problem) > kMostPhases) {
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = problem.axes[a];
    const Index length = std::max(axis.output * axis.stride, kShortestSegment * axis.dilation);
    const bool cut =
        axis.output > 1 && (axis.kernel - 1) * axis.dilation >= kLeastSegments * length;
    lengths_[a] = cut ? std::min(length, axis.input) : axis.input;
  }
}

Index Pieces::count() const {
  return by_phase_ ? phase_count(problem_) : segments(0) * segments(1) * segments(2);
}

Piece Pieces::operator[](Index piece) const {
  if (by_phase_) {
    const Phase phase = input_gradient_phase(problem_, piece);
    return {phase.problem, Pass::forward, phase.weight_offset, phase.output_offset};
  }
  Piece result{problem_, Pass::input_gradient, 0, 0};
  for (int a = kAxes - 1; a >= 0; --a) {
    Axis& axis = result.problem.axes[a];
    const Index begin = take_digit(piece, segments(a)) * lengths_[a];
    if (segments(a) == 1) continue;
    const Index end = std::min(axis.input, begin + lengths_[a]);
    const Index lowest =
        ceil_div(begin + axis.pad - (axis.output - 1) * axis.stride, axis.dilation);
    const Index first_tap = std::clamp<Index>(lowest, 0, axis.kernel - 1);
    const Index last_tap =
        std::clamp(floor_div(end - 1 + axis.pad, axis.dilation), first_tap, axis.kernel - 1);
    axis.input = end - begin;
    axis.kernel = last_tap - first_tap + 1;
    axis.pad += begin - first_tap * axis.dilation;
    result.weight_offset += first_tap * problem_.w.tap[a];
    result.result_offset += begin * problem_.x.space[a];
  }
  return result;
}

}  // namespace tileconv::cpu
