// What the direct passes share: the boxes of positions, and the staging of their inputs.
#pragma once

#include "cpu/grid.h"
#include "cpu/halo.h"
#include "cpu/job.h"
#include "cpu/lookahead.h"

namespace tileconv::cpu {

// The channels that are staged together have about this many taps in all. That spreads the cost of
// reloading a correlation's sums, and keeps the tile small.
inline constexpr Index kChunkSteps = 576;

// The groups that are staged together: enough for long runs of the tensors, but not so many that a
// tile would be mostly halo.
Split groups_together(const Job& job);

// How the input is blocked. One that is only broadcast keeps the order of its tensor, which spares
// a transposition.
Blocking input_blocking(Lanes lanes, Index vector, const View& input);

class DirectTiles {
 public:
  struct Contents {
    Index groups, inputs, outputs;  // The last two are channels of a group.
    bool sums_positions = false;
  };
  DirectTiles() = default;
  // The boxes are as large as L2 allows for such tiles, unless there would be too few.
  DirectTiles(const Job& job, Contents contents, Index wanted_boxes);

  // With lanes across positions, each phase has a tile of its own, in the strides of the input's.
  TileLayout output_layout(Index channels) const;
  // Whether whole vectors lie in the tensor just as they would in a tile.
  bool usable_in_place(const View& view) const;

  Tile stage_input(Range groups, Range channels, const Box& box, Address buffer) const;
  void look_ahead_at_input(Range groups, Range channels, const Box& box,
                           Lookahead& lookahead) const;

  Index input_offset(const Coordinates& output) const {
    return dot(output, scaled(input.stride, halo.advance()));
  }
  // Lists the positions of a box, or its vectors of them: where each is in the input and the
  // output.
  template <class Pair>
  void list(const Coordinates& size, const Coordinates& output_stride,
            std::vector<Pair>& offsets) const {
    list_positions(size, scaled(input.stride, halo.advance()), output_stride,
                   job_->by_position() ? job_->kernels.lanes : 1, offsets);
  }

  // Whether a product's rows and steps come in runs: see Product::row_run.
  bool slides() const { return job_->lanes == Lanes::groups && job_->correlation.axes[2].dense(); }

  Grid grid;
  Halo halo;
  TileLayout input;

 private:
  const Job* job_ = nullptr;
  Index groups_ = 1;
  Coordinates output_size_{};
  Index width_unit_ = 1;
  bool input_in_place_ = false;
};

}  // namespace tileconv::cpu
