#include "cpu/direct/tiles.h"

#include <algorithm>

#include "cpu/driver/cost.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/trace.h"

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

// Of one position, in all its phases.
Index output_bytes(const Job& job, const DirectTiles::Contents& contents) {
  return job.padded_channels({0, contents.groups}, {0, contents.outputs}) *
         volume(job.correlation.phase_counts()) * job.element_bytes();
}

}  // namespace

Split groups_together(const Job& job) {
  const TensorLayout& input = job.correlation.input;
  const TensorLayout& output = job.correlation.output;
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

Blocking input_blocking(const Job& job) {
  if (job.vectors != VectorAxis::channels) return job.blocking();
  const TensorLayout& input = job.correlation.input;
  return {.width =
              input.channels_last() ? std::clamp<Index>(input.channels, 1, job.kernels.lanes) : 1};
}

DirectTiles::DirectTiles(const Job& job, Contents contents, Index wanted_boxes)
    : job_(job),
      contents_(contents),
      width_unit_(choose_width_unit()),
      grid_(choose_grid(wanted_boxes)),
      halo_(job.correlation, grid_.largest(), job.by_position()),
      input_in_place_(can_read_in_place()),
      input_(lay_out_input()) {}

// Of each position of the halo. With vectors across positions, the output's tile has one too.
Index DirectTiles::staged_bytes() const {
  const Blocking blocks = input_blocking(job_);
  const Index inputs = round_up(contents_.groups, blocks.group_unit()) *
                       round_up(contents_.inputs, blocks.channel_unit());
  // A stride that skips part of each cache line prefetches that part too.
  const PhasedAxis& row = job_.correlation.axes[2];
  const bool skips = !job_.correlation.input.channels_last() && 2 * row.residues <= row.stride();
  return inputs * (skips ? 2 : 1) * job_.element_bytes() +
         (job_.by_position() ? output_bytes(job_, contents_) : 0);
}

// Planar rows are cut at whole vectors, unless a huge dilated kernel makes even one too large.
Index DirectTiles::choose_width_unit() const {
  const Correlation& correlation = job_.correlation;
  if (!job_.by_position() && !(correlation.planar() && correlation.pointwise())) return 1;
  const Index lanes = job_.kernels.lanes;
  const Coordinates halo = Halo::size_at_most(correlation, {1, 1, 1, lanes}, job_.by_position());
  return volume(halo) * staged_bytes() <= kThreadBytes / 2 ? lanes : 1;
}

Grid DirectTiles::choose_grid(Index wanted_boxes) const {
  const Correlation& correlation = job_.correlation;
  const bool by_position = job_.by_position();
  const Index listed_together = by_position ? job_.kernels.lanes : 1;
  const Index own_bytes = std::max(kTileBytes / kMostListed / listed_together,
                                   by_position ? 0 : output_bytes(job_, contents_));
  const auto halo_of = [&](const Coordinates& box) {
    return Halo::size_at_most(correlation, box, by_position);
  };
  return Grid(
      {.extents = correlation.extents(),
       .staged = halo_of,
       .staged_cost = static_cast<double>(staged_bytes()),
       .own_cost = static_cast<double>(own_bytes),
       .budget = real(correlation.pointwise() ? fitted_to_cache(job_, kTileBytes) : kTileBytes),
       .wanted_boxes = wanted_boxes,
       .planar = correlation.planar(),
       .width_unit = width_unit_,
       .least_cell = 2 * job_.kernels.tile_rows});
}

bool DirectTiles::can_read_in_place() const {
  const Correlation& correlation = job_.correlation;
  if (!correlation.pointwise()) {
    return job_.vectors == VectorAxis::groups && !has_sliding_window() &&
           Halo::lies_in_input(correlation) && usable_in_place(correlation.input);
  }
  if (job_.vectors != VectorAxis::channels) return usable_in_place(correlation.input);
  // The steps of a weight gradient are positions, and those of the other passes are channels.
  const bool steps_jump = correlation.input.channels_last() == (job_.pass == Pass::weight_gradient);
  const Index tile_channels = job_.kernels.tile_columns * job_.kernels.lanes;
  return job_.has_compute_type() &&
         (!steps_jump || correlation.output.channels <= kMostScatteredReads * tile_channels);
}

TileLayout DirectTiles::lay_out_input() const {
  if (input_in_place_) {
    const bool broadcast = job_.vectors == VectorAxis::channels;
    return {broadcast ? Blocking{} : job_.blocking(), job_.correlation.input};
  }
  return {input_blocking(job_), contents_.groups,   contents_.inputs,
          staged_size(),        job_.kernels.dtype, job_.by_position() ? job_.kernels.lanes : 0};
}

TileLayout DirectTiles::output_layout(Index channels) const {
  const Kernels& kernels = job_.kernels;
  if (job_.by_position()) {
    return {job_.blocking(), contents_.groups, channels,
            staged_size(),   kernels.dtype,    kernels.lanes};
  }
  const Coordinates size = scaled(grid_.largest(), job_.correlation.phase_counts());
  return {job_.blocking(), contents_.groups, channels, size, kernels.dtype};
}

bool DirectTiles::usable_in_place(const TensorLayout& tensor) const {
  const Index lanes = job_.kernels.lanes;
  if (!job_.has_compute_type()) return false;
  if (job_.vectors == VectorAxis::groups) {
    return tensor.group_stride == 1 && tensor.groups % lanes == 0;
  }
  if (job_.vectors == VectorAxis::channels) {
    return tensor.channel_stride == 1 && tensor.channels % lanes == 0;
  }
  return tensor.stride[kWidth] == 1 && tensor.size[kWidth] % lanes == 0 && width_unit_ == lanes &&
         job_.correlation.axes[2].phase_count() == 1;
}

// Rows of whole vectors begin at a whole vector, which keeps the sums and some taps aligned.
Coordinates DirectTiles::staged_size() const {
  constexpr Index kLeastVectors = 4;  // Shorter rows would grow too much.
  const Index lanes = job_.kernels.lanes, width = grid_.largest()[kWidth];
  Coordinates size = halo_.size();
  if (job_.by_position() && width % lanes == 0 && width >= kLeastVectors * lanes) {
    size[kWidth] = round_up(size[kWidth], lanes);
  }
  return size;
}

Tile DirectTiles::stage_input(const View& input, Range groups, Range channels, const Box& box,
                              Address buffer) const {
  if (input_in_place_) {
    note("input in place");
    return Tile{input_, input.data}.from(groups.begin, channels.begin,
                                         scaled(box.origin, halo_.advance()));
  }
  const Tile tile{input_, buffer};
  halo_.for_each_region(groups, channels, box, [&](const Region& region) {
    load_tile(job_.kernels, input, region, tile);
  });
  return tile;
}

void DirectTiles::prefetch_input(const View& input, Range groups, Range channels, const Box& box,
                                 PrefetchQueue& queue) const {
  halo_.for_each_region(groups, channels, box,
                        [&](const Region& region) { queue.add(input, region); });
}

}  // namespace tileconv::cpu
