// A norm and its activation, applied to x tile by tile as a convolution reads it. So the activated
// tensor is never written, and its gradient is gated while that is still in the cache.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "cpu/tile/tile_norm.h"

namespace tileconv::cpu {

// Those of kernels/norm.h, for each channel of each set.
struct ChannelSums {
  std::vector<double> sums, products;
};

class Prologue final : public TileNorm {
 public:
  // If it `scales`, the gated gradient is multiplied by the scale too. Where no gradient passes
  // through statistics, that makes it the gradient of x.
  Prologue(const ActivationKernels& kernels, double slope, const Coefficients& coefficients,
           bool scales)
      : TileNorm(kernels, slope, coefficients), scales_(scales) {}
  // Only before it has any sums.
  Prologue(Prologue&& other) noexcept : TileNorm(other), scales_(other.scales_) {}

  void load(const View& x, const Region& region, Address to, const Coordinates& strides,
            Prefetch* prefetch) const override;

  // Multiplies a region of the gradient by the activation's derivative, on its way from a tile to a
  // tensor that lies as x does. The tile may be that tensor's own memory.
  struct Gradient {
    Address from;
    Coordinates strides;
    Address tensor;
  };
  // It also adds to the sums of a chunk. Those are a sequence of regions that depends on the shape
  // alone, and `chunk` gives their order.
  void gate(const View& x, const Region& region, const Gradient& gradient, Index chunk,
            Traffic traffic);
  // Over all chunks.
  ChannelSums sums() const;

 private:
  double* sums_of(Index set, Index chunk);

  const bool scales_;
  std::mutex mutex_;
  std::map<std::pair<Index, Index>, std::vector<double>> sums_;  // By set and chunk.
};

}  // namespace tileconv::cpu
