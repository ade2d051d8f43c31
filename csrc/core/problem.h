// One description of a convolution, shared by every rank, pass and device.
//
// A Problem is the trilinear form
//
//   sum of  y[n, g, k, o] * w[g, k, c, t] * x[n, g, c, o * stride + t * dilation - pad]
//
// over batch n, group g, output channel k, input channel c, output position o and tap t, where x is
// zero outside its bounds. The passes are its derivatives by y, x and w. A transposed
// convolution is the same Problem with its input as y and its output as x.
#pragma once

#include <array>
#include <cstdint>

#include "core/index.h"

namespace tileconv {

enum class DType : std::uint8_t { float32, float64, bfloat16, float16 };

constexpr Index element_bytes(DType dtype) {
  if (dtype == DType::float64) return 8;
  return dtype == DType::float32 ? 4 : 2;
}

// Each pass is named after what it writes. The first three write y, x and w.
enum class Pass : std::uint8_t {
  forward,
  input_gradient,
  weight_gradient,  // And the bias's, if that is wanted.
  both_gradients,   // All that those two write.
  bias_gradient,    // The sum of y for each channel. It reads nothing of x or w.
};

// What the user allows: "auto", "tiled" (never hand over to torch), "direct" (nor use Winograd).
enum class Algorithm : std::uint8_t { automatic, tiled, direct };

// Depth, height, width. Lower ranks leave the leading axes at their defaults.
inline constexpr int kAxes = 3;
using Extents = std::array<Index, kAxes>;

constexpr Index volume(const Extents& extents) { return extents[0] * extents[1] * extents[2]; }

// The operators refuse a padded input or a dilated kernel longer than this, so sums of a few
// positions along an axis never overflow.
inline constexpr Index kMaxAxisLength = Index{1} << 48;

struct Axis {
  Index input = 1;
  Index output = 1;
  Index kernel = 1;
  Index stride = 1;
  Index dilation = 1;
  Index pad = 0;  // Zeros before the input; negative crops it. `output` implies those after it.
  bool operator==(const Axis&) const = default;
};

// Strides count elements. They may be zero or negative in a tensor that is read.
struct ActivationStrides {
  Index batch = 0;
  Index channel = 0;  // Channel c of group g is channel g * (channels in a group) + c.
  Extents space{};
  bool operator==(const ActivationStrides&) const = default;
};

struct WeightStrides {
  Index group = 0;
  Index out = 0;
  Index in = 0;
  Extents tap{};
  bool operator==(const WeightStrides&) const = default;
};

struct Problem {
  DType dtype = DType::float32;
  int rank = kAxes;  // As the user sees it.
  Index batch = 1;
  Index groups = 1;
  Index in_channels = 1;   // In one group.
  Index out_channels = 1;  // In one group.
  std::array<Axis, kAxes> axes{};
  ActivationStrides x;
  WeightStrides w;
  ActivationStrides y;
  // Pass::both_gradients reads x and w, and writes their gradients with these. Zero otherwise.
  ActivationStrides x_gradient;
  WeightStrides w_gradient;

  bool operator==(const Problem&) const = default;
  constexpr Extents extents(Index Axis::* field) const {
    return {axes[0].*field, axes[1].*field, axes[2].*field};
  }
  constexpr Index taps() const { return volume(extents(&Axis::kernel)); }
};

// One of both gradients, as a pass of its own.
constexpr Problem one_gradient_of(Problem both, Pass pass) {
  if (pass == Pass::input_gradient) both.x = both.x_gradient;
  if (pass == Pass::weight_gradient) both.w = both.w_gradient;
  both.x_gradient = {};
  both.w_gradient = {};
  return both;
}

template <class Pointer>
struct Tensors {
  Pointer x = nullptr, w = nullptr, y = nullptr, bias = nullptr;
};

// The data of a pass. What the pass has no use for is null, and so may a bias be. A bias is
// contiguous. An input gradient reads one over x's channels: that of a transposed convolution.
struct Operands {
  Tensors<const void*> read;
  Tensors<void*> written;
};

}  // namespace tileconv
