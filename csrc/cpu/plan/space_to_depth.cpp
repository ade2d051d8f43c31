#include "cpu/plan/space_to_depth.h"

#include <algorithm>
#include <cstdlib>

namespace tileconv::cpu {
namespace {

// Winograd takes overlapping windows up to this stride, and needs to see it.
constexpr Index kWinogradStride = 2;
// An input gradient writes phases of this many channels as fast as it would write them as channels.
constexpr Index kWideChannels = 32;
// The other passes stage a thin layer best as it is, unless it has wide outputs and more terms than
// this: packing its weights would then take longer than the products.
constexpr Index kMostThinTerms = 1024;

bool pays_to_interleave(const Problem& p, Pass pass, Index kernel, Index phases) {
  if (kernel > phases && phases <= kWinogradStride) return false;
  if (pass == Pass::input_gradient) return p.in_channels < kWideChannels;
  return p.in_channels >= kThinChannels ||
         (p.out_channels >= kWideChannels && p.in_channels * p.taps() > kMostThinTerms);
}

void phases_to_channels(Subproblem& result, int a) {
  const Pass pass = result.pass;
  Problem& p = result.problem;
  Axis& axis = p.axes[a];
  const Index phases = axis.output == 1 ? axis.kernel : axis.stride;
  if (phases <= 1 || axis.dilation != 1) return;
  // What lies beyond the last window matters only to the input gradient, which must zero it.
  const Index read = std::max<Index>(0, (axis.output - 1) * axis.stride + axis.kernel - axis.pad);
  const Index input = pass == Pass::input_gradient ? axis.input : std::min(axis.input, read);
  if (input % phases != 0 || axis.kernel % phases != 0 || axis.pad % phases != 0) return;
  // Only an input gradient has phases of its own, which are slow if they are thin or hold a single
  // position. So it alone gains from channels that aren't interleaved.
  const bool needed =
      pass == Pass::input_gradient && (axis.output == 1 || p.in_channels < kThinChannels);
  // The phases of a channel come right before the next channel's, or there is no next one.
  const bool alone = p.in_channels == 1;
  const bool phases_inside = (p.x.channel == p.x.space[a] * phases || (alone && p.groups == 1)) &&
                             (p.w.in == p.w.tap[a] * phases || alone);
  if (needed && phases_inside) {
    p.x.channel = p.x.space[a];
    p.w.in = p.w.tap[a];
    result.channels.repeats *= phases;
  } else if (!(needed || pays_to_interleave(p, pass, axis.kernel, phases)) ||
             !interleaves_channels(p, a)) {
    return;
  }
  p.in_channels *= phases;
  p.x.space[a] *= phases;
  p.w.tap[a] *= phases;
  axis = {input / phases, axis.output, axis.kernel / phases, 1, 1, axis.pad / phases};
}

}  // namespace

Subproblem space_to_depth(const Subproblem& given) {
  Subproblem result = given;
  // Planar tensors go from the outermost axis inwards, and interleaved ones the other way.
  for (const int a : {0, 1, 2, 1, 0}) phases_to_channels(result, a);
  for (Axis& axis : result.problem.axes) {
    // The stride is free, since no second output follows. This one keeps the next ones off the
    // input, and leaves one tap for each position.
    if (given.pass != Pass::input_gradient || axis.output != 1 || axis.kernel == 1) continue;
    axis.stride = std::max((axis.kernel - 1) * axis.dilation + 1, axis.input + std::abs(axis.pad));
  }
  return result;
}

bool interleaves_channels(const Problem& p, int a) {
  return p.groups == 1 && p.x.space[a] == p.x.channel * p.in_channels &&
         p.w.tap[a] == p.w.in * p.in_channels;
}

}  // namespace tileconv::cpu
