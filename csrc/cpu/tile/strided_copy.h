// A copy between a tensor and a tile, over any axes. It orders and merges them, and picks the leaf
// kernel: rows, a transposition, or single elements.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/base/address.h"
#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

enum class Direction : std::uint8_t { load, store };  // Into the tile, or out of it.

struct TransferAxis {
  Index size, tensor, tile;  // The last two are strides.
};
using TransferAxes = std::array<TransferAxis, 7>;

// No axis is empty.
void strided_copy(const Kernels& kernels, Direction direction, Address tensor, Address tile,
                  const TransferAxes& axes, Traffic traffic = {});

}  // namespace tileconv::cpu
