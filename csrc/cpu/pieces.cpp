#include "cpu/pieces.h"

#include <algorithm>

namespace tileconv::cpu {
namespace {

// A tile holds every phase of its positions, and with more, one position would outgrow L2.
constexpr Index kMostPhases = 2048;
// Shorter segments would be all set-up, and fewer would save nothing.
constexpr Index kShortestSegment = 4;
constexpr Index kLeastSegments = 3;
// A run of phases this long fills a register tile, however many channels there were.
constexpr Index kLongRun = 16;
constexpr int kInnermost = kAxes - 1;

// Phase p holds the taps p + j * stride. Those of a run have as many taps, and begin and end at the
// same multiples of the stride. Empty where runs don't pay.
std::vector<Range> runs_of_phases(const Problem& problem) {
  const Axis& axis = problem.axes[kInnermost];
  const Index stride = axis.stride;
  if (problem.groups != 1 || axis.dilation != 1 || stride == 1 ||
      stride > std::min(axis.kernel, axis.input) || phase_count(problem) / stride > kMostPhases) {
    return {};
  }
  std::vector<Index> cuts{0, stride};
  for (const Index end : {axis.kernel, axis.pad, axis.input + axis.pad}) {
    cuts.push_back(end - floor_div(end, stride) * stride);
  }
  std::ranges::sort(cuts);
  std::vector<Range> runs;
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    if (cuts[i] > cuts[i - 1]) runs.push_back({cuts[i - 1], cuts[i] - cuts[i - 1]});
  }
  // Each piece stages y again, so it should have at least twice the channels that the whole had.
  const Index channels = problem.in_channels;
  const Index length = stride / std::ssize(runs);
  const bool pays = interleaves_channels(problem, kInnermost)
                        ? channels < kThinChannels && length >= 2
                        : channels <= stride && length >= std::min(2 * channels, kLongRun);
  return pays && channels > 0 ? runs : std::vector<Range>{};
}

}  // namespace

Pieces::Pieces(const Problem& given) : whole_(folded(given, Pass::input_gradient)) {
  const Problem& problem = whole_.problem;
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = problem.axes[a];
    const Index length = std::max(axis.output * axis.stride, kShortestSegment * axis.dilation);
    const bool cut =
        axis.output > 1 && (axis.kernel - 1) * axis.dilation >= kLeastSegments * length;
    lengths_[a] = cut ? std::min(length, axis.input) : axis.input;
  }
  // A fold has brought channels enough, and run_of_phases counts on the original ones.
  if (segments(0) * segments(1) * segments(2) == 1 && problem.in_channels == given.in_channels) {
    runs_ = runs_of_phases(problem);
  }
  by_phase_ = runs_.empty() && phase_count(problem) > kMostPhases;
}

Index Pieces::count() const {
  const Problem& problem = whole_.problem;
  if (by_phase_) return phase_count(problem);
  if (runs_.empty()) return segments(0) * segments(1) * segments(2);
  return std::ssize(runs_) * (interleaves_channels(problem, kInnermost) ? 1 : problem.in_channels);
}

Piece Pieces::operator[](Index piece) const {
  if (!by_phase_) return runs_.empty() ? segment(piece) : run_of_phases(piece);
  const Phase phase = input_gradient_phase(whole_.problem, piece);
  return {phase.problem, Pass::forward, phase.weight_offset, phase.output_offset, whole_.channels};
}

Piece Pieces::run_of_phases(Index piece) const {
  const Range run = runs_[take_digit(piece, std::ssize(runs_))];
  Piece result{whole_.problem, Pass::input_gradient, 0, 0, whole_.channels};
  Problem& p = result.problem;
  Index& x_step = p.x.space[kInnermost];
  Index& w_step = p.w.tap[kInnermost];
  if (!interleaves_channels(p, kInnermost)) {  // Each channel has its own pieces.
    result.channels = {.first = piece};
    result.result_offset = piece * p.x.channel;
    result.weight_offset = piece * p.w.in;
    p.in_channels = 1;
    p.x.channel = x_step;
    p.w.in = w_step;
  }
  Axis& axis = p.axes[kInnermost];
  const Index stride = axis.stride;
  const auto strides_in = [&](Index length) { return ceil_div(length - run.begin, stride); };
  const Index first = strides_in(axis.pad);
  result.result_offset += (first * stride + run.begin - axis.pad) * x_step;
  result.weight_offset += run.begin * w_step;
  axis = {.input = strides_in(axis.input + axis.pad) - first,
          .output = axis.output,
          .kernel = strides_in(axis.kernel),
          .pad = first};
  p.in_channels *= run.size;
  x_step *= stride;
  w_step *= stride;
  return result;
}

Piece Pieces::segment(Index piece) const {
  Piece result{whole_.problem, Pass::input_gradient, 0, 0, whole_.channels};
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
    result.weight_offset += first_tap * result.problem.w.tap[a];
    result.result_offset += begin * result.problem.x.space[a];
  }
  return result;
}

}  // namespace tileconv::cpu
