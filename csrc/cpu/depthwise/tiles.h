// The boxes of a stencil pass, and what each needs of the tensors. A tile holds no padding.
#pragma once

#include <vector>

#include "cpu/driver/grid.h"
#include "cpu/driver/job.h"
#include "cpu/tile/prefetch.h"
#include "cpu/tile/tile_norm.h"

namespace tileconv::cpu {

// What is in hand.
struct Portion {
  Range groups;
  Box box;  // Of the grid.
};

// Along each axis, position p of the grid needs a tensor from p * scale + first to p * scale +
// last.
struct Footprint {
  Footprint(const Job& job, const TensorLayout& tensor);

  Coordinates size_at_most(const Coordinates& box) const;
  Region region(const Portion& portion) const;
  // The tensor itself or else the buffer, from the portion's groups and position 0 of the tensor.
  Tile tile(const View& view, const Portion& portion, Address buffer) const;
  // Likewise, and fills the buffer.
  Tile load(const View& view, const Portion& portion, Address buffer, Prefetch* prefetch) const;
  // The buffer, as `tile` gives it, but with the groups side by side.
  Tile interleaved_tile(const Portion& portion, Address buffer) const;
  bool takes_norm() const {
    return in_place && !job.by_position() && TileNorm::suits(job.kernels, tensor);
  }
  // Ends the writing of such a tile.
  void store(const View& view, const Portion& portion, const Tile& tile, Prefetch* prefetch) const;
  bool streams(const View& result) const;

  void prefetch_input(const View& view, const Portion& portion, const Portion& next,
                      PrefetchQueue& queue) const;
  void prefetch_result(const View& view, const Portion& portion, const Portion& next,
                       PrefetchQueue& queue) const;

  const Job& job;
  TensorLayout tensor;
  bool in_place;
  Coordinates scale{1, 1, 1, 1}, first{}, last{};
};

// One thread's tile of a footprint that takes_norm().
class NormedTile {
 public:
  NormedTile(const Footprint& footprint, Address buffer) : footprint_(footprint), buffer_(buffer) {}
  // As Footprint::load. Rows that the last portion had too are kept.
  Tile load(const TileNorm& norm, const View& view, const Portion& portion, Prefetch* prefetch);

 private:
  const Footprint& footprint_;
  const Address buffer_;
  Region held_{};
};

// False if one of them is NaN or infinite. The tile must have held zeros at first.
bool load_finite_weights(const Kernels& kernels, const View& weights, Range groups,
                         const Tile& tile);

struct StencilTiling {
  explicit StencilTiling(const Job& job);

  double elements_of(const Coordinates& box) const;  // Of one group, in all tensors.
  Grid choose_grid(Index wanted_boxes) const;
  // What a portion takes in all, for spreading a prefetch over it.
  Index fmas_of(const Portion& portion, bool with_prologue) const;

  Index buffer_elements(const Footprint& footprint, const Grid& grid) const;
  Index normed_elements(const Footprint& footprint, const Grid& grid) const;
  // Of weights or biases. Their sums have a vector for each, also across positions.
  TileLayout weights_layout(const TensorLayout& weights) const;
  TileLayout sums_layout(const TensorLayout& weights) const;

  const Job& job;
  const bool sweeps = job.pass == Pass::both_gradients;
  // The input and the output of the job's correlation. In a sweep, those are the gradients of y and
  // x, and x itself follows.
  const std::vector<Footprint> footprints;
  const Split groups;
};

}  // namespace tileconv::cpu
