// Cuts the positions of a pass into boxes, one for each tile, and each box into cells.
//
// Both depend on the shape alone. More threads get smaller boxes, but always of whole cells, so
// whatever is summed cell by cell has the same bits on any number of them. A cell lies within one
// image, unless the images are too small.
#pragma once

#include <array>
#include <functional>
#include <string>

#include "cpu/base/coordinates.h"
#include "cpu/base/split.h"

namespace tileconv::cpu {

struct GridRequest {
  Coordinates extents;
  // What a box of some size stages, halo included.
  std::function<Coordinates(const Coordinates&)> staged;
  // A box may take `budget`: this much for each staged position and for each position of its own.
  double staged_cost = 0, own_cost = 0, budget = 0;
  Index wanted_boxes = 1;
  bool planar = false;  // The tensors' rows are contiguous, so short ones are slow.
  Index width_unit = 1;
  Index least_cell = 1;  // In positions.
};

class Grid {
 public:
  Grid() = default;
  // Shrinks the boxes until they meet the request, always along the axis where that wastes least.
  explicit Grid(const GridRequest& request);

  Index count() const;
  Coordinates largest() const;
  Box operator[](Index box) const;
  std::string describe() const;

  // Makes the boxes smaller, along the outermost axis that still has several cells.
  bool divisible() const { return cuts_ != cells_ || can_part_images(); }
  void divide();

 private:
  void choose_cells(Index least_cell);
  bool can_part_images() const { return images_apart_ && splits_[0].divisible(); }

  std::array<Split, kCoordinates> splits_;
  Index width_unit_ = 1;
  bool images_apart_ = false;  // No cell spans images, so the batch may be cut anywhere.
  // Along each axis of a planned box: its cells, and the boxes that it is now cut into.
  Coordinates cells_{1, 1, 1, 1}, cuts_{1, 1, 1, 1};
};

}  // namespace tileconv::cpu
