#include "cpu/direct/padding_regions.h"

#include <algorithm>
#include <array>

#include "cpu/direct/tiles.h"
#include "cpu/driver/cost.h"

namespace tileconv::cpu {
namespace {

// Each region lists its steps, and each tap has a reach.
constexpr double kMostListedSteps = 48 << 10;
constexpr Index kMostTaps = 4096;
// What one more axis must save, to make up for its shorter products.
constexpr double kMostShare = 0.97;
// In aligned loads: a vector of weights that few rows use comes from L2.
constexpr double kUnsharedLoad = 3;
// The set-up of a product, in its register tiles.
constexpr double kSetUpTiles = 0.1;
// Each product of a weight gradient lists its steps as it runs.
constexpr double kListingFmas = 6;

// Elsewhere, padding is promised to count as real zeros.
bool may_leave_out_padding(const Axis& axis) {
  constexpr Index kWideDilation = 4, kLongKernel = 7;
  const Index span = (axis.kernel - 1) * axis.dilation + 1;
  return axis.dilation >= kWideDilation || axis.kernel >= kLongKernel ||
         3 * (span - 1) >= 2 * std::max(axis.input, axis.output);
}

Range reach_along(const Axis& axis, Index tap) {
  if (!may_leave_out_padding(axis)) return {0, axis.output};
  const Index shift = shift_of(axis, tap);
  const Index begin = std::clamp<Index>(ceil_div(-shift, axis.stride), 0, axis.output);
  return {begin, std::clamp(ceil_div(axis.input - shift, axis.stride), begin, axis.output) - begin};
}

}  // namespace

// A weight gradient has a product for each reach, and the other passes one for each region.
PaddingChoice choose_padding_axes(const Job& job) {
  const Correlation& correlation = job.correlation;
  const Index taps = correlation.taps();
  const Index phases = volume(correlation.phase_counts());
  PaddingChoice best;
  if (job.vectors != VectorAxis::channels || taps == 0 || std::max(taps, phases) > kMostTaps)
    return best;
  const bool reduces = job.pass == Pass::weight_gradient;
  const double columns = std::max(1.0, channel_blocks(job, correlation.output));
  const Index staged = std::max(kBlockSteps * phases / taps, input_blocking(job).channel_unit());
  const Index steps = taps * std::clamp<Index>(correlation.input.channels, 1, staged);
  const double all_rows = real(reduces ? steps : volume(correlation.extents()));
  const auto slowdown = [&](Index products) {
    const double rows = std::max(1.0, all_rows / real(products));
    const double tiles = rows / real(job.kernels.tile_rows);
    return fma_slowdown(job, rows, columns, 1,
                        std::max(1.0, kUnsharedLoad / std::max(1.0, tiles))) *
               (1 + kSetUpTiles / tiles) +
           (reduces ? kListingFmas / (rows * columns) : 0);
  };
  double terms_left = 1;
  Index products = 1;
  for (int a = 0; a < kAxes; ++a) {
    const PhasedAxis& along = correlation.axes[a];
    Index terms = 0, all_terms = 0, regions = 1;
    for (const AxisPhase& phase : along.phases) {
      const Axis& axis = phase.axis;
      Index edges = 0;
      for (Index tap = 0; tap < axis.kernel; ++tap) {
        const Range reach = reach_along(axis, tap);
        terms += reach.size;
        edges += (reach.begin > 0 ? 1 : 0) + (reach.end() < axis.output ? 1 : 0);
      }
      all_terms += axis.kernel * axis.output;
      regions = std::max(regions, std::min(edges + 1, axis.output));
    }
    terms_left *= real(terms) / real(all_terms);
    products *= reduces ? along.taps : regions;
    if (!reduces && real(products * steps) * terms_left > kMostListedSteps) break;
    const double share = terms_left * slowdown(products) / slowdown(1);
    if (share <= kMostShare * best.share) best = {a + 1, share, products};
  }
  return best;
}

std::vector<Box> reach_of_taps(const Correlation& correlation, int axes, const Coordinates& phase) {
  std::vector<Box> reaches;
  if (axes == 0) return reaches;
  const auto axis = [&](int a) { return correlation.axes[a].phases[phase[a + 1]].axis; };
  Coordinates kernel{1, 1, 1, 1};
  for (int a = 0; a < axes; ++a) kernel[a + 1] = axis(a).kernel;
  for_each_position(kernel, [&](const Coordinates& tap) {
    Box reach{.size = correlation.extents_of(phase)};
    for (int a = 0; a < axes; ++a) {
      const Range range = reach_along(axis(a), tap[a + 1]);
      reach.origin[a + 1] = range.begin;
      reach.size[a + 1] = range.size;
    }
    reaches.push_back(reach);
  });
  return reaches;
}

std::vector<Box> padding_regions(const Coordinates& extents, const std::vector<Box>& reaches) {
  std::array<std::vector<Index>, kCoordinates> edges;
  Coordinates counts{};
  for (int a = 0; a < kCoordinates; ++a) {
    std::vector<Index>& along = edges[a];
    along = {0, extents[a]};
    for (const Box& reach : reaches)
      along.insert(along.end(), {reach.origin[a], reach.origin[a] + reach.size[a]});
    std::ranges::sort(along);
    along.erase(std::unique(along.begin(), along.end()), along.end());
    counts[a] = std::ssize(along) - 1;
  }
  std::vector<Box> boxes;
  for_each_position(counts, [&](const Coordinates& region) {
    Box& box = boxes.emplace_back();
    for (int a = 0; a < kCoordinates; ++a) {
      box.origin[a] = edges[a][region[a]];
      box.size[a] = edges[a][region[a] + 1] - box.origin[a];
    }
  });
  return boxes;
}

}  // namespace tileconv::cpu
