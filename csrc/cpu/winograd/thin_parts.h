// Stages a strided tensor with so few channels that all its parts share their vectors.
#pragma once

#include "cpu/tile/strided_copy.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

// The tile has a position for each `parts` of the region's height and width, and its channels are
// [part][channel]. The data pass through the memory behind it, which holds the whole region.
void move_thin_parts(const Kernels& kernels, Direction direction, const View& view,
                     const Region& region, const std::array<Index, 2>& parts, const Tile& tile);

}  // namespace tileconv::cpu
