#include "cpu/depthwise/tiles.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/depthwise/ribbons.h"
#include "cpu/driver/cost.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// A box of each tensor. It grows up to the second for a fair box of a large kernel.
constexpr double kTileBytes = 384 << 10, kMostTileBytes = 640 << 10;
// A fair box is this many times as long as its halo.
constexpr Index kLengthsOfHalo = 3;
// With more taps, a copy is cheap beside them, and spreads their inputs over the sets of L1.
constexpr Index kFewTaps = 64;
// Memory is fastest in order, so channels_last takes these many groups together.
constexpr Index kLeastInterleaved = 128, kMostInterleaved = 1024;
// Small planes come in boxes of this many images, which share the set-up of each group.
constexpr Index kImagesTogether = 4;

bool usable_in_place(const Job& job, const TensorLayout& tensor) {
  if (!job.has_compute_type()) return false;
  if (job.by_position()) return tensor.stride[kWidth] == 1;
  return tensor.group_stride == 1 && job.problem.taps() <= kFewTaps &&
         (job.kernels.stencils->masks_lanes || tensor.groups % job.kernels.lanes == 0);
}

Footprint input_of(const Job& job, const Correlation& correlation) {
  Footprint input(job, correlation.input);
  for (int a = 0; a < kAxes; ++a) {
    const PhasedAxis& along = correlation.axes[a];
    input.scale[a + 1] = along.stride();
    if (along.taps == 0) continue;
    Index first = kMaxAxisLength;
    for (const AxisPhase& phase : along.phases) {
      if (phase.axis.kernel > 0) first = std::min(first, shift_of(phase.axis, 0));
    }
    input.first[a + 1] = first;
    input.last[a + 1] = first + along.span;
  }
  return input;
}

std::vector<Footprint> footprints_of(const Job& job, bool sweeps) {
  const Correlation& correlation = job.correlation;
  Footprint input = input_of(job, correlation);
  Footprint output(job,
                   sweeps ? x_layout(job.problem, job.problem.x_gradient) : correlation.output);
  output.scale = correlation.phase_counts();
  for (int a = 0; a < kCoordinates; ++a) output.last[a] = output.scale[a] - 1;
  if (!sweeps) return {input, output};
  for (int a = 0; a < kCoordinates; ++a) {  // The weight gradient reads the box itself.
    input.first[a] = std::min<Index>(0, input.first[a]);
    input.last[a] = std::max<Index>(0, input.last[a]);
  }
  return {input, output, input_of(job, forward_correlation(job.problem))};
}

Coordinates fair_box(const Job& job) {
  Coordinates fair{1};
  for (int a = 0; a < kAxes; ++a) fair[a + 1] = 1 + kLengthsOfHalo * job.correlation.axes[a].span;
  fair[kWidth] = std::max(fair[kWidth], job.kernels.stencils->longest_ribbon);
  return fair;
}

Index groups_together(const StencilTiling& tiling) {
  const Job& job = tiling.job;
  const double budget = kTileBytes / real(job.element_bytes());
  if (job.by_position()) {
    Coordinates images = job.correlation.extents();
    images[0] = std::min(images[0], kImagesTogether);
    const Index sums = job.problem.taps() * job.kernels.lanes;
    return static_cast<Index>(budget / (tiling.elements_of(images) + real(sums)));
  }
  if (job.correlation.planar()) return 1;
  return std::clamp(static_cast<Index>(budget / tiling.elements_of(fair_box(job))),
                    job.problem.taps() <= kFewTaps ? kLeastInterleaved : 1, kMostInterleaved);
}

}  // namespace

Footprint::Footprint(const Job& job, const TensorLayout& tensor)
    : job(job), tensor(tensor), in_place(usable_in_place(job, tensor)) {}

Coordinates Footprint::size_at_most(const Coordinates& box) const {
  Coordinates size{};
  for (int a = 0; a < kCoordinates; ++a)
    size[a] = std::min(tensor.size[a], (box[a] - 1) * scale[a] + last[a] - first[a] + 1);
  return size;
}

Region Footprint::region(const Portion& portion) const {
  Region region{portion.groups, {0, 1}};
  for (int a = 0; a < kCoordinates; ++a) {
    const Index origin = portion.box.origin[a], size = tensor.size[a];
    const Index begin = std::clamp<Index>(origin * scale[a] + first[a], 0, size);
    const Index end = (origin + portion.box.size[a] - 1) * scale[a] + last[a] + 1;
    region.runs[a] = {.first = begin, .count = std::clamp(end, begin, size) - begin, .at = begin};
  }
  return region;
}

Tile Footprint::tile(const View& view, const Portion& portion, Address buffer) const {
  note(in_place ? "stencil in place" : "stencil staged");
  if (in_place) return Tile{{job.blocking(), tensor}, view.data}.from(portion.groups.begin, 0);
  const auto [n, d, h, w] = region(portion).runs;
  const TileLayout layout(job.blocking(), portion.groups.size, 1,
                          {n.count, d.count, h.count, w.count}, job.kernels.dtype);
  return Tile{layout, buffer}.from(0, 0, {-n.at, -d.at, -h.at, -w.at});
}

Tile Footprint::load(const View& view, const Portion& portion, Address buffer,
                     Prefetch* prefetch) const {
  const Tile result = tile(view, portion, buffer);
  if (!in_place) load_tile(job.kernels, view, region(portion), result, {prefetch});
  return result;
}

Tile Footprint::interleaved_tile(const Portion& portion, Address buffer) const {
  const auto [n, d, h, w] = region(portion).runs;
  TileLayout layout(job.blocking(), tensor);
  const Index position = round_up(portion.groups.size, layout.blocking.width),
              row = w.count * position;
  layout.stride = {d.count * h.count * row, h.count * row, row, position};
  return Tile{layout, buffer}.from(0, 0, {-n.at, -d.at, -h.at, -w.at});
}

void Footprint::store(const View& view, const Portion& portion, const Tile& tile,
                      Prefetch* prefetch) const {
  const Traffic traffic{prefetch, streams(view)};
  if (!in_place) store_tile(job.kernels, view, region(portion), tile, traffic);
  if (traffic.streams) finish_streaming();
}

// The rows of a plane begin anywhere in a line.
bool Footprint::streams(const View& result) const {
  return !job.by_position() && worth_streaming(job.kernels, result);
}

// Neighbouring boxes share their halo, which is in the cache already.
void Footprint::prefetch_input(const View& view, const Portion& portion, const Portion& next,
                               PrefetchQueue& queue) const {
  const Region held = region(portion);
  Region wanted = region(next);
  for (int a = 0; a < kCoordinates && next.groups == portion.groups; ++a) {
    Coordinates origin = portion.box.origin;
    origin[a] += portion.box.size[a];
    if (origin != next.box.origin) continue;
    Run& run = wanted.runs[a];
    const Index shared = std::max<Index>(0, held.runs[a].first + held.runs[a].count - run.first);
    run = {run.first + shared, run.count - shared};
  }
  queue.add(view, wanted);
}

// A tile is stored last, so there is time to fetch its own lines.
void Footprint::prefetch_result(const View& view, const Portion& portion, const Portion& next,
                                PrefetchQueue& queue) const {
  queue.add(view, region(in_place ? next : portion));
}

Tile NormedTile::load(const TileNorm& norm, const View& view, const Portion& portion,
                      Prefetch* prefetch) {
  Region needed = footprint_.region(portion);
  const auto [n, d, h, w] = needed.runs;
  const Tile tile = footprint_.interleaved_tile(portion, buffer_);
  const Index row = tile.layout.stride[2];

  const Region held = std::exchange(held_, needed);
  const auto is_held = [&](int a) {
    return held.runs[a].first == needed.runs[a].first && held.runs[a].count == needed.runs[a].count;
  };
  const Index dropped = h.first - held.runs[2].first;
  const Index kept = std::min(h.count, held.runs[2].count - dropped);
  Address fresh = buffer_;
  if (held.groups == needed.groups && is_held(0) && is_held(1) && is_held(kWidth) &&
      n.count * d.count == 1 && dropped >= 0 && kept > 0) {
    note("normed rows kept");
    fresh = buffer_ + kept * row;
    std::memmove(buffer_.data, (buffer_ + dropped * row).data, fresh.data - buffer_.data);
    needed.runs[2] = {h.first + kept, h.count - kept};
  }
  norm.load(view, needed, fresh, tile.layout.stride, prefetch);
  return tile;
}

bool load_finite_weights(const Kernels& kernels, const View& weights, Range groups,
                         const Tile& tile) {
  load_tile(kernels, weights, weight_region(weights, groups, {0, 1}, {0, 1}), tile);
  return kernels.all_finite(tile.data.data, tile.layout.elements / kernels.lanes);
}

StencilTiling::StencilTiling(const Job& job)
    : job(job),
      footprints(footprints_of(job, sweeps)),
      groups(job.problem.groups, job.blocking().group_unit(), groups_together(*this)) {}

double StencilTiling::elements_of(const Coordinates& box) const {
  double sum = 0;
  for (const Footprint& footprint : footprints) sum += real(volume(footprint.size_at_most(box)));
  return sum;
}

Grid StencilTiling::choose_grid(Index wanted_boxes) const {
  Coordinates extents = job.correlation.extents();
  for (int a = 0; a < kCoordinates && sweeps; ++a)
    extents[a] = std::max(extents[a], job.correlation.input.size[a]);
  const double bytes =
      real(job.padded_channels({0, groups.largest()}, {0, 1}) * job.element_bytes());
  // In a sweep, the halo of y is about that of x over the stride.
  const Footprint& haloed = footprints[sweeps ? 2 : 0];
  return Grid({.extents = extents,
               .staged = [&](const Coordinates& box) { return haloed.size_at_most(box); },
               .staged_cost = bytes + (sweeps ? bytes / real(volume(haloed.scale)) : 0),
               .own_cost = bytes * real(volume(footprints[1].scale)),
               .budget = std::clamp(bytes * elements_of(fair_box(job)), kTileBytes, kMostTileBytes),
               .wanted_boxes = wanted_boxes,
               .planar = true,
               .width_unit = job.by_position() ? job.kernels.lanes : 1,
               .least_cell = job.kernels.stencils->longest_ribbon});
}

Index StencilTiling::fmas_of(const Portion& portion, bool with_prologue) const {
  const auto vectors = [&](const Coordinates& size) {
    return vectors_in(job, size, portion.groups.size);
  };
  const Coordinates phases = job.correlation.phase_counts();
  Index fmas = vectors(scaled(portion.box.size, phases)) * fmas_of_output(job.correlation);
  if (sweeps) fmas += vectors(portion.box.size) * job.problem.taps();
  for (const Footprint& footprint : footprints) {
    if (!footprint.in_place)
      fmas += vectors(footprint.size_at_most(portion.box.size)) * kFmasOfCopy;
  }
  if (job.corrects) fmas += vectors(footprints[0].size_at_most(portion.box.size)) * kFmasOfNorm;
  if (!with_prologue) return fmas;
  const Footprint& x = footprints[sweeps ? 2 : 0];
  return fmas + vectors(x.size_at_most(portion.box.size)) * (sweeps ? 2 : 1) * kFmasOfNorm;
}

Index StencilTiling::buffer_elements(const Footprint& footprint, const Grid& grid) const {
  const Coordinates size = footprint.size_at_most(grid.largest());
  const TileLayout layout(job.blocking(), groups.largest(), 1, size, job.kernels.dtype);
  return footprint.in_place ? 0 : layout.elements;
}

Index StencilTiling::normed_elements(const Footprint& footprint, const Grid& grid) const {
  return volume(footprint.size_at_most(grid.largest())) *
         round_up(groups.largest(), job.kernels.lanes);
}

TileLayout StencilTiling::weights_layout(const TensorLayout& weights) const {
  TileLayout layout(job.blocking(), groups.largest(), 1, weights.size, job.kernels.dtype);
  layout.elements = round_up(layout.elements, job.kernels.lanes);
  return layout;
}

TileLayout StencilTiling::sums_layout(const TensorLayout& weights) const {
  const Index lanes = job.kernels.lanes;
  return {blocking_for(VectorAxis::groups, lanes),
          groups.largest() * (job.by_position() ? lanes : 1), 1, weights.size, job.kernels.dtype};
}

}  // namespace tileconv::cpu
