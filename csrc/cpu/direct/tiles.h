// What the direct passes share: the boxes of positions, and the staging of their inputs.
#pragma once

#include "cpu/driver/grid.h"
#include "cpu/driver/halo.h"
#include "cpu/driver/job.h"
#include "cpu/tile/prefetch.h"

namespace tileconv::cpu {

// An ic_block has about this many taps in all. That spreads the cost of reloading a correlation's
// sums, and keeps the tile small.
inline constexpr Index kBlockSteps = 576;
// It has no more channels of a planar input than this, since more would leave short rows.
inline constexpr Index kMostPlanes = 160;

// The groups that are staged together: enough for long runs of the tensors, but not so many that a
// tile would be mostly halo.
Split groups_together(const Job& job);

// How the input is blocked. One that is only broadcast keeps the order of its tensor, which spares
// a transposition.
Blocking input_blocking(const Job& job);

class DirectTiles {
 public:
  struct Contents {
    Index groups, inputs, outputs;  // The last two are channels of a group.
  };
  // The boxes are as large as L2 allows for such tiles, unless there would be too few.
  DirectTiles(const Job& job, Contents contents, Index wanted_boxes);

  const Grid& grid() const { return grid_; }
  const Halo& halo() const { return halo_; }
  const TileLayout& input() const { return input_; }
  bool input_in_place() const { return input_in_place_; }
  // With vectors across positions, each phase has a tile of its own, in the strides of the input's.
  TileLayout output_layout(Index channels) const;
  // Whether whole vectors lie in the tensor just as they would in a tile.
  bool usable_in_place(const TensorLayout& tensor) const;

  Tile stage_input(const View& input, Range groups, Range channels, const Box& box,
                   Address buffer) const;
  void prefetch_input(const View& input, Range groups, Range channels, const Box& box,
                      PrefetchQueue& queue) const;

  Index input_offset(const Coordinates& output) const {
    return dot(output, scaled(input_.stride, halo_.advance()));
  }
  // Lists the positions of a box, or its vectors of them: where each is in the input and the
  // output.
  template <class Pair>
  void list(const Coordinates& size, const Coordinates& output_stride,
            std::vector<Pair>& offsets) const {
    list_positions(size, scaled(input_.stride, halo_.advance()), output_stride,
                   job_.by_position() ? job_.kernels.lanes : 1, offsets);
  }

  // Whether a product's rows and steps come in runs: see Product::row_run.
  bool has_sliding_window() const {
    return job_.vectors == VectorAxis::groups && job_.correlation.axes[2].dense();
  }

 private:
  // The steps of the constructor, in the order of the members that they make.
  Index staged_bytes() const;
  Index choose_width_unit() const;
  Grid choose_grid(Index wanted_boxes) const;
  bool can_read_in_place() const;
  Coordinates staged_size() const;
  TileLayout lay_out_input() const;

  const Job& job_;
  const Contents contents_;
  const Index width_unit_;
  const Grid grid_;
  const Halo halo_;
  const bool input_in_place_;
  const TileLayout input_;
};

}  // namespace tileconv::cpu
