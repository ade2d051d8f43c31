// Tiles: cache-sized copies of part of a tensor, in the compute type and the order a kernel likes.
//
// Only load_tile and store_tile know a tensor's layout and type. They transpose, pad and convert.
// Weights and biases pass through them too, as tensors whose "batch" is the input channel.
#pragma once

#include <array>

#include "cpu/address.h"
#include "cpu/kernels.h"
#include "cpu/split.h"

namespace tileconv::cpu {

// Batch, depth, height, width.
inline constexpr int kCoordinates = 1 + kAxes;
inline constexpr int kWidth = kCoordinates - 1;
using Coordinates = std::array<Index, kCoordinates>;

constexpr Coordinates with_batch(Index batch, const Extents& space) {
  return {batch, space[0], space[1], space[2]};
}
constexpr Index volume(const Coordinates& size) { return size[0] * size[1] * size[2] * size[3]; }
constexpr Coordinates scaled(const Coordinates& a, const Coordinates& b) {
  return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
}
constexpr Index dot(const Coordinates& a, const Coordinates& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

// Calls visit(position) for each position below `size`, the width fastest.
template <class Visit>
void for_each_position(const Coordinates& size, Visit visit) {
  for (Index n = 0; n < size[0]; ++n) {
    for (Index d = 0; d < size[1]; ++d) {
      for (Index h = 0; h < size[2]; ++h) {
        for (Index w = 0; w < size[3]; ++w) visit(Coordinates{n, d, h, w});
      }
    }
  }
}

struct View {
  Address data;
  Index groups = 0, group_stride = 0;
  Index channels = 0, channel_stride = 0;  // Within a group.
  Coordinates size{1, 1, 1, 1};
  Coordinates stride{};

  // For weights: the same tensor, with input and output channels exchanged.
  View transposed() const;
  bool channels_last() const { return channel_stride == 1 && groups * channels > 1; }
};

View x_view(const Problem& problem, Address x);
View y_view(const Problem& problem, Address y);
View weight_view(const Problem& problem, Address w);
View bias_view(Index groups, Index channels, Address bias);

// A tile is [group][channel][n][d][h][w][lane]. Either groups or channels come in blocks of
// `lanes`, and one lane makes it planar.
struct Blocking {
  bool across_groups = false;
  Index lanes = 1;

  Index group_unit() const { return across_groups ? lanes : 1; }
  Index channel_unit() const { return across_groups ? 1 : lanes; }
};

struct TileLayout {
  Blocking blocking;
  Index group_stride = 0;    // From one group, or block of them, to the next.
  Index channel_stride = 0;  // Likewise.
  Coordinates stride{};
  Index elements = 0;

  TileLayout() = default;
  // Each plane ends with `slack` spare elements, for a vector that runs past its last position.
  TileLayout(Blocking blocking, Index groups, Index channels, const Coordinates& size, DType dtype,
             Index slack = 0);
  // Describes a tensor itself as a tile. Its lanes must be contiguous.
  TileLayout(Blocking blocking, const View& view);

  // Packs the positions without gaps. They are no more than the tile was made for.
  void resize(const Coordinates& size);

  Index offset(Index group, Index channel) const {
    const Index lanes = blocking.lanes;
    return blocking.across_groups
               ? group / lanes * group_stride + channel * channel_stride + group % lanes
               : group * group_stride + channel / lanes * channel_stride + channel % lanes;
  }
};

struct Tile {
  TileLayout layout;
  Address data;

  Address at(Index group, Index channel) const { return data + layout.offset(group, channel); }
  // The part that begins at these blocks and this position.
  Tile from(Index group, Index channel, const Coordinates& position = {}) const {
    return {layout, at(group, channel) + dot(position, layout.stride)};
  }
};

// Along one axis, the tensor's positions first + i * step are the tile's positions at + i.
struct Run {
  Index first = 0;
  Index count = 1;
  Index step = 1;
  Index at = 0;
};

// The part of a run that lies inside [0, size).
Run clip(const Run& run, Index size);

struct Region {
  Range groups;
  Range channels;
  std::array<Run, kCoordinates> runs{};
};

struct Box {
  Coordinates origin{};
  Coordinates size{1, 1, 1, 1};
};

Region box_region(Range groups, Range channels, const Box& box = {});
// All taps of some weights.
Region weight_region(const View& weights, Range groups, Range channels, Range inner_channels);

// Positions outside the tensor, and the spare lanes of a last block, become zeros.
void load_tile(const Kernels& kernels, const View& view, const Region& region, const Tile& tile);
// Positions outside the tensor, and spare lanes, are dropped.
void store_tile(const Kernels& kernels, const View& view, const Region& region, const Tile& tile);

void zero_elements(Address first, Index count);
// Zeroes the first positions of these groups and channels.
void zero_planes(const Tile& tile, Index groups, Index channels, Index positions);

}  // namespace tileconv::cpu
