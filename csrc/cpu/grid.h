// Cuts the positions of a pass into boxes, one for each tile.
#pragma once

#include <array>
#include <functional>
#include <string>

#include "cpu/tile.h"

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

  // As cpu::share_out, for a correlation: its boxes split the result too.
  void share_out(Index threads, Index tasks, Split& groups, Split& outputs);

 private:
  std::array<Split, kCoordinates> splits_;
};

}  // namespace tileconv::cpu
