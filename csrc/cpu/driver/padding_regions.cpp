#include "cpu/driver/padding_regions.h"

#include <algorithm>
#include <array>

namespace tileconv::cpu {
namespace {

// Narrower regions, or more of them, would leave the register tiles too few rows.
constexpr Index kLeastDilation = 4;
constexpr Index kMostKernel = 3;
// A smaller saving is lost in the shorter products.
constexpr double kMostShare = 0.9;

Range reach_along(const Axis& axis, Index tap) {
  if (axis.dilation < kLeastDilation) return {0, axis.output};
  const Index shift = shift_of(axis, tap);
  const Index begin = std::clamp<Index>(ceil_div(-shift, axis.stride), 0, axis.output);
  return {begin, std::clamp(ceil_div(axis.input - shift, axis.stride), begin, axis.output) - begin};
}

}  // namespace

double share_of_terms(const Correlation& correlation, VectorAxis vectors) {
  if (vectors != VectorAxis::channels) return 1;
  double share = 1;
  for (const PhasedAxis& along : correlation.axes) {
    if (along.phase_count() > 1 || along.taps == 0 || along.taps > kMostKernel) return 1;
    const Axis& axis = along.phases[0].axis;
    Index terms = 0;
    for (Index tap = 0; tap < axis.kernel; ++tap) terms += reach_along(axis, tap).size;
    share *= static_cast<double>(terms) / static_cast<double>(axis.kernel * axis.output);
  }
  return share <= kMostShare ? share : 1;
}

std::vector<Box> reach_of_taps(const Correlation& correlation, VectorAxis vectors) {
  std::vector<Box> reaches;
  if (share_of_terms(correlation, vectors) == 1) return reaches;
  Coordinates kernel{1};
  for (int a = 0; a < kAxes; ++a) kernel[a + 1] = correlation.axes[a].taps;
  for_each_position(kernel, [&](const Coordinates& tap) {
    Box reach{.size = correlation.extents()};
    for (int a = 0; a < kAxes; ++a) {
      const Range range = reach_along(correlation.axes[a].phases[0].axis, tap[a + 1]);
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
