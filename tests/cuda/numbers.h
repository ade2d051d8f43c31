// bfloat16 and float16 on the host.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/elements.h"

namespace tileconv::test {

template <class T>
inline constexpr DType kDTypeOf =
    sizeof(T) == 2 ? (std::is_same_v<T, cuda::BFloat16> ? DType::bfloat16 : DType::float16)
                   : (sizeof(T) == 4 ? DType::float32 : DType::float64);

inline float decode_half(std::uint16_t bits, DType dtype) {
  if (dtype == DType::bfloat16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t rest = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000U | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;  // The exponents' biases differ by 112.
}

// To nearest, ties to even.
inline std::uint16_t encode_half(float value, DType dtype) {
  const int mantissa_bits = dtype == DType::bfloat16 ? 7 : 10;
  const int lowest_exponent = dtype == DType::bfloat16 ? -126 : -14;
  const int infinity = 0x7fff >> mantissa_bits << mantissa_bits;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(std::ilogb(value), lowest_exponent);
  const auto units = std::lrint(std::ldexp(std::abs(value), mantissa_bits - exponent));
  // The leading 1 of `units`, and a carry, add to the exponent field.
  return sign | std::min<long>(infinity, ((exponent - lowest_exponent) << mantissa_bits) + units);
}

template <class T>
cuda::Sum<T> decode(T value) {
  if constexpr (sizeof(T) == 2) {
    return decode_half(value.bits, kDTypeOf<T>);
  } else {
    return value;
  }
}

template <class T>
T encode(cuda::Sum<T> value) {
  if constexpr (sizeof(T) == 2) {
    return {encode_half(value, kDTypeOf<T>)};
  } else {
    return value;
  }
}

}  // namespace tileconv::test
