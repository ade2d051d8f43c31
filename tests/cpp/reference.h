// The three passes as one plain loop in float64, and the stored types as plain arithmetic.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/problem.h"

namespace tileconv::test {

template <class Visit>
void for_each_index(const Extents& size, Visit visit) {
  for (Index d = 0; d < size[0]; ++d) {
    for (Index h = 0; h < size[1]; ++h) {
      for (Index w = 0; w < size[2]; ++w) visit(Extents{d, h, w});
    }
  }
}

constexpr Index offset_of(const Extents& index, const Extents& strides) {
  return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
}

// Calls visit(x, w, y) with the offsets of each term of the trilinear form that lies inside x.
template <class Visit>
void for_each_term(const Problem& p, Visit visit) {
  for_each_index(p.extents(&Axis::output), [&](const Extents& output) {
    for_each_index(p.extents(&Axis::kernel), [&](const Extents& tap) {
      Extents input;
      for (int a = 0; a < kAxes; ++a) {
        const Axis& axis = p.axes[a];
        input[a] = output[a] * axis.stride + tap[a] * axis.dilation - axis.pad;
        if (input[a] < 0 || input[a] >= axis.input) return;
      }
      for_each_index({p.batch, p.groups, p.out_channels}, [&](const Extents& index) {
        const auto [n, g, k] = index;
        const Index x =
            n * p.x.batch + g * p.in_channels * p.x.channel + offset_of(input, p.x.space);
        const Index w = g * p.w.group + k * p.w.out + offset_of(tap, p.w.tap);
        const Index y =
            n * p.y.batch + (g * p.out_channels + k) * p.y.channel + offset_of(output, p.y.space);
        for (Index c = 0; c < p.in_channels; ++c) visit(x + c * p.x.channel, w + c * p.w.in, y);
      });
    });
  });
}

inline bool reads_padding(const Problem& problem) {
  return std::ranges::any_of(problem.axes, [](const Axis& axis) {
    const Index last =
        (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation - axis.pad;
    return axis.pad > 0 || last >= axis.input;
  });
}

constexpr int mantissa_bits(DType dtype) {
  if (dtype == DType::float64) return 52;
  if (dtype == DType::float32) return 23;
  return dtype == DType::bfloat16 ? 7 : 10;
}

// The distance between the stored values round `value`.
inline double last_place(DType dtype, double value) {
  constexpr int kLowestHalfExponent = -14;
  const int lowest = dtype == DType::float16 ? kLowestHalfExponent : -126;
  return std::ldexp(
      1.0, std::max(value == 0 ? lowest : std::ilogb(value), lowest) - mantissa_bits(dtype));
}

// To nearest, and ties to even.
inline double rounded(DType dtype, double value) {
  if (dtype == DType::float64 || !std::isfinite(value)) return value;
  const double unit = last_place(dtype, value);
  const double nearest = std::nearbyint(value / unit) * unit;
  constexpr double kLargestHalf = 65504;
  const bool overflows = dtype == DType::float16 && std::abs(nearest) > kLargestHalf;
  return overflows ? nearest * std::numeric_limits<double>::infinity() : nearest;
}

inline double read_element(DType dtype, const void* data, Index offset) {
  if (dtype == DType::float64) return static_cast<const double*>(data)[offset];
  if (dtype == DType::float32) return static_cast<const float*>(data)[offset];
  const std::uint32_t bits = static_cast<const std::uint16_t*>(data)[offset];
  if (dtype == DType::bfloat16) return std::bit_cast<float>(bits << 16);
  // Moved to float32's places, the value is too small by the difference of the exponents' biases.
  const std::uint32_t special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return std::bit_cast<float>((bits >> 15 << 31) | ((bits & 0x7fff) << 13) | special) * 0x1p112;
}

inline void write_element(DType dtype, void* data, Index offset, double value) {
  value = rounded(dtype, value);
  if (dtype == DType::float64) {
    static_cast<double*>(data)[offset] = value;
  } else if (dtype == DType::float32) {
    static_cast<float*>(data)[offset] = static_cast<float>(value);
  } else if (dtype == DType::bfloat16) {
    static_cast<std::uint16_t*>(data)[offset] =
        std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16;
  } else {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value * 0x1p-112));
    static_cast<std::uint16_t*>(data)[offset] = (bits >> 31 << 15) | ((bits >> 13) & 0x7fff);
  }
}

}  // namespace tileconv::test
