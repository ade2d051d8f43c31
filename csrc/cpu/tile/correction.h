// The last step of a batch norm's backward pass, taken by the convolution before that norm as it
// reads the gated gradient. So the gradient of its output y is never written.
#pragma once

#include "cpu/tile/tile_norm.h"

namespace tileconv::cpu {

class Correction final : public TileNorm {
 public:
  // The kernels are those without an activation. y lies as its gradient does.
  Correction(const ActivationKernels& kernels, const Coefficients& coefficients, const void* y)
      : TileNorm(kernels, 0, coefficients), y_(y) {}

  View y(const TensorLayout& gated) const { return {gated, y_}; }

  void load(const View& gated, const Region& region, Address to, const Coordinates& strides,
            Prefetch* prefetch) const override {
    const Address first_y = y(gated).data;
    for_each_patch(gated, region, strides, prefetch, [&](Patch& patch, const Place& place) {
      patch.tensors[kPatchX] = {(first_y + place.in_tensor).data, gated.stride[kWidth]};
      patch.tensors[kPatchGrad] = {(gated.data + place.in_tensor).data, gated.stride[kWidth]};
      patch.tensors[kPatchXGrad] = {(to + place.in_tile).data, strides[kWidth]};
      kernels_.correct(patch);
    });
  }

 private:
  const void* const y_;
};

}  // namespace tileconv::cpu
