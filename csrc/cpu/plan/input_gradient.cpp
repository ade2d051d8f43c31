#include "cpu/plan/input_gradient.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/lowering.h"
#include "cpu/base/coordinates.h"
#include "cpu/base/split.h"
#include "cpu/plan/dead_taps.h"
#include "cpu/plan/space_to_depth.h"

namespace tileconv::cpu {
namespace {

// A tile holds every phase of its positions, and with more, one position would outgrow L2.
constexpr Index kMostPhases = 2048;
constexpr int kInnermost = kAxes - 1;

// Segments of x, each with just the taps that reach it. A correlation multiplies every tap at every
// position, and if y is much shorter than the kernel, nearly all of that is padding.

Index segment_length(const Axis& axis) {
  // Shorter segments would be all set-up, and fewer would save nothing.
  constexpr Index kShortestSegment = 4;
  constexpr Index kLeastSegments = 3;
  const Index length = std::max(axis.output * axis.stride, kShortestSegment * axis.dilation);
  const bool pays = axis.output > 1 && (axis.kernel - 1) * axis.dilation >= kLeastSegments * length;
  return pays ? std::min(length, axis.input) : axis.input;
}

Subproblem segment_of(Subproblem whole, int a, Range segment) {
  Axis& axis = whole.problem.axes[a];
  axis.input = segment.size;
  axis.pad += segment.begin;
  drop_dead_taps(whole, a);
  whole.x_offset += segment.begin * whole.problem.x.space[a];
  return whole;
}

std::vector<Subproblem> cut_into_segments(const Subproblem& whole) {
  std::vector<Subproblem> segments{whole};
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = whole.problem.axes[a];
    const Index length = segment_length(axis);
    if (length == axis.input) continue;
    for (const Subproblem& coarse : std::exchange(segments, {})) {
      for_each_block({0, axis.input}, length,
                     [&](Range segment) { segments.push_back(segment_of(coarse, a, segment)); });
    }
  }
  return segments;
}

// Runs of the width's phases, which become channels: for a thin layer with a long stride, where
// space_to_depth can't take all phases at once. Phase p holds the taps p + j * stride. Those of a
// run have as many taps, and begin and end at the same multiples of the stride.

std::vector<Range> runs_of_phases(const Axis& axis) {
  std::vector<Index> cuts{0, axis.stride};
  for (const Index end : {axis.kernel, axis.pad, axis.input + axis.pad}) {
    cuts.push_back(end - floor_div(end, axis.stride) * axis.stride);
  }
  std::ranges::sort(cuts);
  std::vector<Range> runs;
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    if (cuts[i] > cuts[i - 1]) runs.push_back({cuts[i - 1], cuts[i] - cuts[i - 1]});
  }
  return runs;
}

// Each run stages y again, so it should have at least twice the channels that the whole had.
bool runs_pay(const Problem& problem) {
  constexpr Index kLongRun = 16;  // It fills a register tile, however many channels there were.
  const Axis& axis = problem.axes[kInnermost];
  const Index channels = problem.in_channels;
  if (problem.groups != 1 || axis.dilation != 1 || axis.stride == 1 ||
      axis.stride > std::min(axis.kernel, axis.input) ||
      phase_count(problem) / axis.stride > kMostPhases) {
    return false;
  }
  const Index length = axis.stride / std::ssize(runs_of_phases(axis));
  if (interleaves_channels(problem, kInnermost)) return channels < kThinChannels && length >= 2;
  return channels <= axis.stride && length >= std::min(2 * channels, kLongRun);
}

// The channels of `whole` must be interleaved along the width.
Subproblem run_as_channels(Subproblem whole, Range run) {
  Problem& p = whole.problem;
  Axis& axis = p.axes[kInnermost];
  const Index stride = axis.stride;
  const auto strides_in = [&](Index length) { return ceil_div(length - run.begin, stride); };
  const Index first = strides_in(axis.pad);
  whole.x_offset += (first * stride + run.begin - axis.pad) * p.x.space[kInnermost];
  whole.w_offset += run.begin * p.w.tap[kInnermost];
  axis = {.input = strides_in(axis.input + axis.pad) - first,
          .output = axis.output,
          .kernel = strides_in(axis.kernel),
          .pad = first};
  p.in_channels *= run.size;
  p.x.space[kInnermost] *= stride;
  p.w.tap[kInnermost] *= stride;
  return whole;
}

// A lone channel is interleaved along any axis.
Subproblem channel_of(Subproblem whole, Index channel) {
  Problem& p = whole.problem;
  whole.channels = {.first = channel};
  whole.x_offset += channel * p.x.channel;
  whole.w_offset += channel * p.w.in;
  p.in_channels = 1;
  p.x.channel = p.x.space[kInnermost];
  p.w.in = p.w.tap[kInnermost];
  return whole;
}

std::vector<Subproblem> cut_into_runs(const Subproblem& whole) {
  const Problem& problem = whole.problem;
  const bool interleaved = interleaves_channels(problem, kInnermost);
  std::vector<Subproblem> runs;
  for (Index channel = 0; channel < (interleaved ? 1 : problem.in_channels); ++channel) {
    for (const Range run : runs_of_phases(problem.axes[kInnermost])) {
      runs.push_back(run_as_channels(interleaved ? whole : channel_of(whole, channel), run));
    }
  }
  return runs;
}

// Single phases, where a stride has more of them than a tile can hold. Most may have no tap, so all
// of x gets its zeros or bias first, and only the others are then visited.

std::vector<Index> phases_with_taps(const Axis& axis) {
  const Index period = axis.stride / std::gcd(axis.stride, axis.dilation);
  std::vector<Index> phases;
  for (Index tap = 0; tap < std::min(period, axis.kernel); ++tap) {
    const Index position = tap * axis.dilation - axis.pad;
    const Index phase = position - floor_div(position, axis.stride) * axis.stride;
    if (phase < phase_count(axis)) phases.push_back(phase);
  }
  return phases;
}

Rewrite cut_into_phases(const Subproblem& whole) {
  const Problem& problem = whole.problem;
  std::array<std::vector<Index>, kAxes> along;
  Coordinates counts{1};
  for (int a = 0; a < kAxes; ++a) {
    along[a] = phases_with_taps(problem.axes[a]);
    counts[a + 1] = std::ssize(along[a]);
  }
  std::vector<Subproblem> phases;
  for_each_position(counts, [&](const Coordinates& at) {
    Index number = 0;
    for (int a = 0; a < kAxes; ++a) {
      number = number * phase_count(problem.axes[a]) + along[a][at[a + 1]];
    }
    const Phase phase = input_gradient_phase(problem, number);
    phases.push_back({phase.problem, Pass::forward, whole.channels,
                      whole.x_offset + phase.output_offset, whole.w_offset + phase.weight_offset});
  });
  return {phases, std::ssize(phases) < phase_count(problem)};
}

}  // namespace

std::vector<Rewrite> rewrites_of_input_gradient(const Subproblem& given) {
  const Subproblem whole = space_to_depth(given);
  const Problem& problem = whole.problem;
  std::vector<Rewrite> rewrites;
  std::vector<Subproblem> segments = cut_into_segments(whole);
  // If space_to_depth has made channels, there are enough, and runs count on the original ones.
  if (segments.size() == 1 && problem.in_channels == given.problem.in_channels &&
      runs_pay(problem)) {
    rewrites.push_back({cut_into_runs(whole)});
  }
  if (phase_count(problem) <= kMostPhases) rewrites.push_back({std::move(segments)});
  if (phase_count(problem) > std::min(kMostPhases, 2 * problem.taps()))
    rewrites.push_back(cut_into_phases(whole));
  return rewrites;
}

}  // namespace tileconv::cpu
