// Tiles: cache-sized copies of part of a tensor, in the compute type and the order a kernel likes.
//
// load_tile and store_tile take any layout and type. They transpose, pad and convert.
// Weights and biases pass through them too, as tensors whose "batch" is the input channel.
#pragma once

#include <array>

#include "cpu/base/address.h"
#include "cpu/base/coordinates.h"
#include "cpu/base/split.h"
#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

// Where a tensor's elements lie. Plans hold these, and a View adds the data.
struct TensorLayout {
  DType dtype = DType::float32;
  Index groups = 0, group_stride = 0;
  Index channels = 0, channel_stride = 0;  // Within a group.
  Coordinates size{1, 1, 1, 1};
  Coordinates stride{};

  // For weights: the same tensor, with input and output channels exchanged.
  TensorLayout transposed() const;
  bool channels_last() const { return channel_stride == 1 && groups * channels > 1; }
  Index elements() const { return groups * channels * volume(size); }
};

struct View : TensorLayout {
  View(const TensorLayout& layout, const void* first) : TensorLayout(layout), data(first, dtype) {}
  Address data;
};

TensorLayout x_layout(const Problem& problem, const ActivationStrides& strides);
TensorLayout y_layout(const Problem& problem);
TensorLayout weight_layout(const Problem& problem, const WeightStrides& strides);
TensorLayout bias_layout(const Problem& problem, Index channels);

// A tile is [group][channel][n][d][h][w][lane]. Either groups or channels come in blocks of
// `width`, and a width of one makes it planar.
struct Blocking {
  bool across_groups = false;
  Index width = 1;

  Index group_unit() const { return across_groups ? width : 1; }
  Index channel_unit() const { return across_groups ? 1 : width; }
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
  TileLayout(Blocking blocking, const TensorLayout& tensor);

  // Packs the positions without gaps. They are no more than the tile was made for.
  void resize(const Coordinates& size);

  Index offset(Index group, Index channel) const {
    const Index width = blocking.width;
    return blocking.across_groups
               ? group / width * group_stride + channel * channel_stride + group % width
               : group * group_stride + channel / width * channel_stride + channel % width;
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

Region box_region(Range groups, Range channels, const Box& box = {});
// All taps of some weights.
Region weight_region(const TensorLayout& weights, Range groups, Range channels,
                     Range inner_channels);

// Positions outside the tensor, and the spare lanes of a last block, become zeros.
void load_tile(const Kernels& kernels, const View& view, const Region& region, const Tile& tile,
               Traffic traffic = {});
// Positions outside the tensor, and spare lanes, are dropped.
void store_tile(const Kernels& kernels, const View& view, const Region& region, const Tile& tile,
                Traffic traffic = {});

// Whether a result is too large for any cache, and lies so that vectors fill its lines. Writing it
// past the caches then spares reading it first. A task that did so ends with finish_streaming.
// `in_pairs` says that two neighbouring vectors of channels are always stored together.
bool worth_streaming(const Kernels& kernels, const View& result, bool in_pairs = false);
void finish_streaming();

void zero_elements(Address first, Index count);
// Zeroes the first positions of these groups and channels.
void zero_planes(const Tile& tile, Index groups, Index channels, Index positions);

}  // namespace tileconv::cpu
