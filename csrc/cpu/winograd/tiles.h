// What the Winograd passes share: the squares of height and width, and the input's transform.
//
// A square of `side` outputs and `taps` taps a side takes kPoints multiplications. All else is
// brought to that form. A stride splits the kernel into parts, which are summed like channels, as
// are the taps along the depth. A dilation splits the outputs into sheets with dense kernels, and
// so do the phases of a strided input gradient. A lone sheet would be copied position by position,
// so along the width a box holds those of a small dilation side by side: strands.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "cpu/driver/grid.h"
#include "cpu/driver/halo.h"
#include "cpu/driver/job.h"
#include "cpu/runtime/scratch.h"
#include "cpu/tile/prefetch.h"

namespace tileconv::cpu {

struct SquareShape {
  Index taps = 0, side = 0;
  std::array<Index, 2> parts{}, sheets{};  // Along the height and the width.
  std::array<Index, 2> strands{1, 1};      // Their squares take turns. Only the width has several.
  Coordinates extents{};                   // Of one sheet: batch, depth, and squares.
  // Squares that cover too much begin one output early, so that both ends leave out a point.
  std::array<Index, 2> lead{};
  std::array<bool, 2> overhangs{};

  // The positions that some squares read along an axis.
  Index inputs_of(Index squares, int axis) const {
    return (squares * side + (kSide - side) * strands[axis]) * parts[axis];
  }
  Index first_output_of(Index square, int axis) const {
    return square * side - lead[axis] * strands[axis];
  }
  Index part_count() const { return parts[0] * parts[1]; }
  Index sheet_count() const { return sheets[0] * sheets[1]; }
};

// Nothing if the correlation doesn't have that form.
std::optional<SquareShape> square_shape(const Correlation& correlation);

// The groups of a place: one block, or as many narrow ones as fill a staged tile's channels.
Split split_groups(const Job& job);

// Transformed tiles: one for each point and part, whose positions are squares.
struct PointLayout {
  PointLayout() = default;
  PointLayout(const TileLayout& tile, Index parts, DType dtype);
  Index elements() const { return kPoints * point_stride; }

  TileLayout tile;
  Index point_stride = 0;
};

// A box of squares in one sheet, for a few groups.
struct Place {
  Range groups;
  std::array<Index, 2> sheet{};
  Box box;
};

class WinogradTiles {
 public:
  // A box has at most `squares`, and fewer if there wouldn't be `wanted_boxes` of all sheets.
  WinogradTiles(const Job& job, Index squares, Index wanted_boxes);

  const SquareShape& shape() const { return shape_; }
  Index boxes() const { return grid_.count() * shape_.sheet_count(); }
  const Grid& grid() const { return grid_; }
  std::string describe() const;
  // `box` counts the boxes of all sheets.
  Place place(Range groups, Index box) const;
  const AxisPhase& phase(const Place& place, int axis) const;

  Index staged_elements() const;
  // With `by_square`, the channels of each slice lie together, instead of those of each vector.
  PointLayout input_points(Index channels, bool by_square = false) const;
  PointLayout output_points(Index channels, bool by_square = false) const;
  // For each channel, part and tap along the depth, its offset in the input's points.
  std::vector<Index> list_terms(const PointLayout& input, Index channels) const;
  Index terms_per_channel() const { return shape_.part_count() * job_.correlation.axes[0].taps; }

  Index depth_advance() const { return depth_.advance(); }
  Index vector_fmas(const Place& place, Index inputs, Range outputs) const {
    return kPoints * volume(place.box.size) * inputs * terms_per_channel() *
           job_.padded_channels(place.groups, outputs) / job_.kernels.lanes;
  }

  void prefetch_input(const View& input, const Place& place, Range channels,
                      PrefetchQueue& queue) const;
  void expand_input(const View& input, const Place& place, Range channels, Address staging,
                    const PointLayout& layout, Address points) const;

  // The outputs of a place, as a tile in `staging`, and the region of the tensor that they are.
  Tile output_tile(const Place& place, Index channels, Address staging) const;
  Region output_region(const Place& place, Range channels) const;
  // Calls transform(batch, group) for batches that cover the squares of a tile of outputs.
  template <class Visit>
  void for_each_output_row(const Place& place, Index channels, const Tile& tile,
                           const PointLayout& layout, Address points, Visit transform) const {
    for_each_row(place.box.size, place.groups.size, channels, tile, {1, 1}, layout, points,
                 transform);
  }

 private:
  // All but the channels and the depth, which are staged in pieces.
  Region input_region(const Place& place) const;
  Coordinates staged_size(Coordinates squares) const;
  TileLayout layout_of(Index channels, const Coordinates& size, bool by_square = false) const;

  template <class Visit>
  void for_each_row(const Coordinates& squares, Index groups, Index channels, const Tile& tile,
                    const std::array<Index, 2>& spacing, const PointLayout& layout, Address points,
                    Visit transform) const {
    const Coordinates& stride = tile.layout.stride;
    const Index strands = shape_.strands[1];
    const Coordinates first_stride = scaled(stride, {1, 1, shape_.side * spacing[0], 1});
    const Index column_stride = stride[kWidth] * spacing[1] * strands;
    Transform row{.items = squares[kWidth] / strands,
                  .blocks = ceil_div(channels, tile.layout.blocking.channel_unit()),
                  .squares = {nullptr, shape_.side * column_stride, tile.layout.channel_stride},
                  .row_stride = stride[2] * spacing[0],
                  .column_stride = column_stride,
                  .points = {nullptr, layout.tile.stride[kWidth] * strands,
                             layout.tile.offset(0, job_.blocking().channel_unit())},
                  .point_stride = layout.point_stride,
                  .bias = {nullptr, 0, job_.kernels.lanes}};
    if (row.points.block_stride < row.points.item_stride) {  // Takes the points in their order.
      std::swap(row.items, row.blocks);
      for (TransformSide* side : {&row.squares, &row.points, &row.bias}) {
        std::swap(side->item_stride, side->block_stride);
      }
    }
    for_each_position({squares[0], squares[1], squares[2], strands}, [&](const Coordinates& first) {
      for (Index group = 0; group < groups; group += tile.layout.blocking.group_unit()) {
        row.squares.data = (tile.at(group, 0) + dot(first, first_stride)).data;
        row.points.data =
            (points + layout.tile.offset(group, 0) + dot(first, layout.tile.stride)).data;
        transform(row, group);
      }
    });
  }

  const Job& job_;
  SquareShape shape_;
  Index groups_;
  Grid grid_;
  Coordinates largest_;  // Before the boxes are shared out.
  AxisHalo depth_;
};

// Tiling(job, squares), with fewer squares until its scratch is within the limit.
template <class Tiling>
Tiling fitted_tiling(const Job& job, Index squares) {
  for (;; squares = squares * 3 / 4) {
    Tiling tiling(job, squares);
    if (squares == 1 || tiling.thread_bytes() <= kThreadBytes) return tiling;
  }
}

}  // namespace tileconv::cpu
