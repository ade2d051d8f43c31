#include "cpu/direct_tiles.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace tileconv::cpu {
namespace {

// A tile of each tensor. They share L2 with the weights and with what is being prefetched.
constexpr Index kTileBytes = 320 << 10;
// Keeps the table of positions from outgrowing a thin layer's tiles.
constexpr Index kMostListed = 2048;
// Channels to stage together: whole positions where the tensors allow, since memory is fastest in
// order, and otherwise enough planes to spread the cost of a copy's set-up.
constexpr Index kInterleavedChannels = 256;
constexpr Index kPlanarChannels = 8;
// A fair box is this many times as long as its halo.
constexpr Index kLengthsOfHalo = 3;
// Steps that jump through a tensor miss the TLB and crowd a few sets of L1. Up to this many
// register tiles may take them, before a copy is cheaper.
constexpr Index kMostScatteredReads = 4;

}  // namespace

Split groups_together(const Job& job) {
  const View& input = job.correlation.input;
  const View& output = job.correlation.output;
  double bytes = 2.0 * static_cast<double>(job.element_bytes());  // A channel's, in both tiles.
  for (const PhasedAxis& axis : job.correlation.axes) {
    const Index fair = std::min(axis.length() * axis.stride(), kLengthsOfHalo * axis.span);
    bytes *= static_cast<double>(std::max<Index>(1, fair + axis.span));
  }
  const bool interleaved = input.channels_last() || output.channels_last();
  const Index channels = std::min(interleaved ? kInterleavedChannels : kPlanarChannels,
                                  static_cast<Index>(kTileBytes / bytes));
  return {output.groups, job.blocking().group_unit(),
          channels / std::max(input.channels, output.channels)};
}

Blocking input_blocking(Lanes lanes, Index vector, const View& input) {
  if (lanes != Lanes::channels) return blocking_for(lanes, vector);
  return {.lanes = input.channels_last() ? std::clamp<Index>(input.channels, 1, vector) : 1};
}

DirectTiles::DirectTiles(const Job& job, Contents contents, Index wanted_boxes)
    : job_(&job), groups_(contents.groups) {
  const Correlation& correlation = job.correlation;
  const Index vector = job.kernels.lanes;
  const bool by_position = job.by_position();
  const Blocking input_blocks = input_blocking(job.lanes, vector, correlation.input);
  const Index input_lanes = round_up(groups_, input_blocks.group_unit()) *
                            round_up(contents.inputs, input_blocks.channel_unit());
  const Index output_lanes =
      job.lanes_for({0, groups_}, {0, contents.outputs}) * volume(correlation.phase_counts());
  const Index staged_bytes = (input_lanes + (by_position ? output_lanes : 0)) * job.element_bytes();
  const Index own_bytes =
      by_position ? kTileBytes / kMostListed / vector
                  : std::max(output_lanes * job.element_bytes(), kTileBytes / kMostListed);
  const auto staged = [&](const Coordinates& box) {
    return Halo::size_at_most(correlation, box, by_position);
  };

  // Planar rows are cut at whole vectors, unless a huge dilated kernel makes even one too large.
  if (by_position || (correlation.planar() && correlation.pointwise())) {
    if (volume(staged({1, 1, 1, vector})) * staged_bytes <= kThreadBytes / 2) width_unit_ = vector;
  }
  grid = Grid({.extents = correlation.extents(),
               .staged = staged,
               .staged_cost = static_cast<double>(staged_bytes),
               .own_cost = static_cast<double>(own_bytes),
               .budget = kTileBytes,
               .wanted_boxes = wanted_boxes,
               .planar = correlation.planar(),
               .width_unit = width_unit_});
  halo = Halo(correlation, grid.largest(), by_position);
  output_size_ = by_position ? halo.size() : scaled(grid.largest(), correlation.phase_counts());

  const bool broadcast = job.lanes == Lanes::channels;
  const bool scattered =
      correlation.input.channels_last() == contents.sums_positions &&
      correlation.output.channels > kMostScatteredReads * job.kernels.tile_columns * vector;
  if (correlation.pointwise()) {
    input_in_place_ = job.has_compute_type(correlation.input) &&
                      (broadcast ? !scattered : usable_in_place(correlation.input));
  } else if (job.lanes == Lanes::groups && !slides()) {  // A sliding window needs its tile.
    input_in_place_ = Halo::lies_in_input(correlation) && usable_in_place(correlation.input);
  }
  input = input_in_place_ ? TileLayout(broadcast ? Blocking{} : job.blocking(), correlation.input)
                          : TileLayout(input_blocks, groups_, contents.inputs, halo.size(),
                                       job.kernels.dtype, by_position ? vector : 0);
}

TileLayout DirectTiles::output_layout(Index channels) const {
  const Kernels& kernels = job_->kernels;
  return {job_->blocking(), groups_,       channels,
          output_size_,     kernels.dtype, job_->by_position() ? kernels.lanes : 0};
}

bool DirectTiles::usable_in_place(const View& view) const {
  const Index vector = job_->kernels.lanes;
  if (!job_->has_compute_type(view)) return false;
  if (job_->lanes == Lanes::groups) return view.group_stride == 1 && view.groups % vector == 0;
  if (job_->lanes == Lanes::channels)
    return view.channel_stride == 1 && view.channels % vector == 0;
  return view.stride[kWidth] == 1 && view.size[kWidth] % vector == 0 && width_unit_ == vector &&
         job_->correlation.axes[2].phase_count() == 1;
}

Tile DirectTiles::stage_input(Range groups, Range channels, const Box& box, Address buffer) const {
  const View& view = job_->correlation.input;
  if (input_in_place_) {
    return Tile{input, view.data}.from(groups.begin, channels.begin,
                                       scaled(box.origin, halo.advance()));
  }
  const Tile tile{input, buffer};
  halo.for_each_region(groups, channels, box,
                       [&](const Region& region) { load_tile(job_->kernels, view, region, tile); });
  return tile;
}

void DirectTiles::look_ahead_at_input(Range groups, Range channels, const Box& box,
                                      Lookahead& lookahead) const {
  halo.for_each_region(groups, channels, box, [&](const Region& region) {
    lookahead.add(job_->correlation.input, region);
  });
}

}  // namespace tileconv::cpu
