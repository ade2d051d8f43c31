// How much of a tensor is not zero.
#pragma once

#include "cpu/tile/tile_norm.h"

namespace tileconv::cpu {

// In eighths, so that a layer needs few plans.
inline constexpr int kDense = 8;

struct Densities {
  int x = kDense, y = kDense;  // Of what a pass reads: y is the output's gradient.
  bool operator==(const Densities&) const = default;
};

// From a sample whose places depend on the shape alone. The tensor has elements, and its channels
// side by side. With a norm, it is the density of what that makes of the tensor.
int density_of(const Kernels& kernels, const View& tensor, const TileNorm* norm);

}  // namespace tileconv::cpu
