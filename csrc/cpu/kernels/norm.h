// The contract of the kernels for norms and activations. Plain data, as in kernels.h.
//
// For each element x of a patch, with the coefficients of its channel:
//
//   d = x - center,   z = d * scale + shift,   gated = grad * activation'(z)
//
//   moments:  sums += d,  products += d * d
//   apply:    result = activation(z + residual)
//   activate: result = activation(x + residual)
//   gate:     sums += gated,  products += gated * d,  x_grad = gated * scale
//   correct:  x_grad = gated * scale + d * tilt + offset + addend
//
// An element's bits don't depend on its place in the patch, and z has the same bits in every
// kernel. A tensor that is written may be one that is read.
#pragma once

#include "core/activation.h"
#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

// Elements that are contiguous within a row.
struct Rows {
  void* data = nullptr;
  Index stride = 0;
  bool streams = false;  // See Traffic. Each row then begins a cache line.
};

enum PatchTensor : std::uint8_t {
  kPatchX,
  kPatchResidual,  // Optional. `gate` and `correct` add it to grad.
  kPatchResult,    // Optional in `gate` and `correct`, which then read it in place of z.
  kPatchGrad,
  kPatchAddend,  // Optional, and read by `correct` alone.
  kPatchGated,   // Optional, and written by `gate` alone.
  kPatchXGrad,   // Optional in `gate`.
  kPatchTensors,
};
enum Coefficient : std::uint8_t { kCenter, kScale, kShift, kTilt, kOffset, kCoefficients };

// `moments` and `gate` take no more channels in a row than this.
inline constexpr Index kMostPatchChannels = 1024;
// A patch is summed in the compute type, and rounding errors grow with the length of a sum.
inline constexpr Index kMostPatchRows = 256;

struct Patch {
  Index rows, length;
  bool planar;  // Each row is a channel. If not, each column is.
  Rows tensors[kPatchTensors];
  const void* coefficients[kCoefficients];  // Each is followed by a vector that may be read.
  double slope;
  double *sums, *products;  // One for each channel. Optional in `gate`.
  Prefetch* prefetch;       // Not for a planar patch. Each vector counts for kFmasOfNorm.
};
inline constexpr Index kFmasOfNorm = 8;

struct ActivationKernels {
  void (*apply)(const Patch&);
  void (*activate)(const Patch&);
  void (*gate)(const Patch&);
  void (*correct)(const Patch&);
};

// Each row is normalized by itself, and each column has a weight and a bias.
struct LayerPatch {
  Index rows, length;
  Rows x, grad;
  Rows result;  // Or the gradient of x, which is optional.
  const void *weight, *bias;
  double eps;
  void* statistics;               // kLayerStatistics elements for each row, which `backward` reads.
  void *weight_sums, *bias_sums;  // Elements that `backward` adds to, up to a whole vector.
};
inline constexpr Index kLayerStatistics = 2;

struct NormKernels {
  void (*moments)(const Patch&);
  ActivationKernels activations[kActivationKinds];
  void (*layer_forward)(const LayerPatch&);
  void (*layer_backward)(const LayerPatch&);
};

// Of the same instruction set and type.
const NormKernels& norm_kernels_for(const Kernels& kernels);

}  // namespace tileconv::cpu
