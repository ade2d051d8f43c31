// A norm and its activation, applied to x tile by tile as a convolution reads it. So the activated
// tensor is never written, and its gradient is gated while that is still in the cache.
//
// x and its gradient are dense, have the compute type, and have their channels side by side.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "cpu/kernels/norm.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

class Prologue {
 public:
  // The coefficients are those of kernels/norm.h, up to the shift: one for each channel.
  Prologue(const ActivationKernels& kernels, double slope, Index channels,
           const std::array<Address, kShift + 1>& coefficients)
      : kernels_(kernels), slope_(slope), channels_(channels), coefficients_(coefficients) {}

  // Whether the tensor's channels, whatever their groups, lie as they must.
  static bool suits(const Kernels& kernels, const TensorLayout& tensor);

  // The region lies inside x, has steps of one, and has one group or one channel of each. `to` is
  // its first element's place, and `strides` those of the positions there.
  void apply(const View& x, const Region& region, Address to, const Coordinates& strides,
             Prefetch* prefetch) const;

  // Multiplies the gradient by the activation's derivative, and adds to the sums of a chunk. Those
  // are a sequence of regions that depends on the shape alone, and `chunk` gives their order.
  void gate(const View& x, const View& gradient, const Region& region, Index chunk,
            Prefetch* prefetch);
  // Over all chunks: the sums of kernels/norm.h, and then the products.
  std::vector<double> sums() const;

 private:
  // Calls run(patch, its offset by the other strides, its first channel) for patches that cover the
  // region. They have x as their one tensor.
  template <class RunPatch>
  void for_each_patch(const View& x, const Region& region, const Coordinates& other_strides,
                      Prefetch* prefetch, RunPatch run) const;
  double* sums_of(Index chunk);

  const ActivationKernels& kernels_;
  const double slope_;
  const Index channels_;
  const std::array<Address, kShift + 1> coefficients_;
  std::mutex mutex_;
  std::map<Index, std::vector<double>> chunk_sums_;
};

}  // namespace tileconv::cpu
