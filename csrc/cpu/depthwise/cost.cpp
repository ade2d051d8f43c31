#include <algorithm>

#include "cpu/depthwise/depthwise.h"
#include "cpu/depthwise/ribbons.h"
#include "cpu/depthwise/tiles.h"

namespace tileconv::cpu {
namespace {

// Beyond these, the tables and tiles would grow large.
constexpr Index kMostPhases = 64;
constexpr Index kMostTaps = 2048;
constexpr double kMostElementsOfPosition = 2048;
constexpr Index kBitsOfMask = 64;  // In a StencilRow.

constexpr Rate kFma{"stencil_fma", 0.9};
// Of a weight gradient whose sums are too many for L1.
constexpr Rate kDistantFma{"stencil_distant_fma", 1.35};
constexpr Index kNearSums = 256;
// For each input of a run, across groups and across positions.
constexpr Rate kLoad{"stencil_load", 0.1};
constexpr Rate kUnalignedLoad{"stencil_unaligned_load", 0.5};
// Across positions, where each run has to spread its mask over a vector.
constexpr double kMasksInVectors = 1.4;
// For each output that a ribbon has room for.
constexpr Rate kRun{"stencil_run", 1};
constexpr Rate kRibbon{"stencil_ribbon", 1.5};
// For each vector of a tensor.
constexpr Rate kStream{"stencil_stream", 0.5};
// These tiles move faster than others: they have no padding, and the copies prefetch.
constexpr double kShareOfMove = 0.8;

bool suits_kernels(const Job& job) {
  const Problem& problem = job.problem;
  const Axis& crossing = problem.axes[crossing_axis(job)];
  const Index columns = (crossing.kernel - 1) * crossing.dilation + job.kernels.lanes;
  return problem.in_channels == 1 && problem.out_channels == 1 &&
         job.correlation.input.elements() > 0 &&
         volume(job.correlation.phase_counts()) <= kMostPhases && problem.taps() <= kMostTaps &&
         problem.axes[0].kernel * crossing.kernel <= kBitsOfMask &&
         (!job.by_position() || (crossing.stride == 1 && columns <= kBitsOfMask));
}

Cost ribbons_of(const Job& job, const Correlation& correlation, bool reduces) {
  const TensorLayout& weights = correlation.weights;
  const Cost fma = reduces && volume(weights.size) > kNearSums ? kDistantFma : kFma;
  const Cost masked_load =
      job.kernels.stencils->masks_lanes ? kUnalignedLoad : real(job.kernels.lanes) * kElement;
  const Cost load = job.by_position() ? masked_load : kLoad;
  const PhasedAxis &deep = correlation.axes[0], &crossing = correlation.axes[crossing_axis(job)];
  const double tap_rows = real(deep.taps * crossing.taps);
  Cost row;
  for (const AxisPhase& phase : correlation.axes[ribbon_axis(job)].phases) {
    const Axis& axis = phase.axis;
    if (axis.kernel == 0) continue;
    const RibbonShape shape(axis, axis.output, job.kernels.stencils->longest_ribbon);
    const double runs = real(
        shape.period * ceil_div(axis.kernel, shape.period * job.kernels.stencils->longest_run));
    const double outputs = real(axis.output), ribbons = outputs / real(shape.length);
    const double room = ribbons * real(job.kernels.stencils->longest_ribbon);
    const double inputs = runs * (outputs - ribbons) + ribbons * real(axis.kernel);
    row = row +
          tap_rows * (outputs * real(axis.kernel) * fma + inputs * load + room * runs * kRun) +
          room * real(deep.phase_count() * crossing.phase_count()) * kRibbon;
  }
  Coordinates rows = correlation.extents();
  rows[1 + ribbon_axis(job)] = 1;
  const bool has_mask_registers = job.kernels.lanes * job.element_bytes() == kCacheLine;
  const double slowdown = job.by_position() && !has_mask_registers ? kMasksInVectors : 1;
  return slowdown * real(vectors_in(job, rows, weights.groups)) * row;
}

}  // namespace

std::optional<Estimate> estimate_stencil(const Job& job) {
  const Problem& problem = job.problem;
  if (!suits_kernels(job)) return std::nullopt;
  const StencilTiling tiling(job);
  if (tiling.elements_of({1, 1, 1, 1}) > kMostElementsOfPosition) return std::nullopt;
  Cost cost = ribbons_of(job, job.correlation, job.pass == Pass::weight_gradient);
  if (job.pass == Pass::both_gradients)
    cost = cost + ribbons_of(job, forward_correlation(problem), true);
  const Grid grid = tiling.choose_grid(1);
  for (const Footprint& footprint : tiling.footprints) {
    const TensorLayout& tensor = footprint.tensor;
    cost = cost + real(tensor.elements()) / real(job.kernels.lanes) * kStream;
    if (footprint.in_place) continue;
    const Index positions = grid.count() * volume(footprint.size_at_most(grid.largest()));
    cost = cost + kShareOfMove * real(positions) *
                      (job.by_position() ? move_planes : move_blocks)(job, tensor, 1);
  }
  return Estimate{cost};
}

}  // namespace tileconv::cpu
