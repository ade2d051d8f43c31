// Division by a number that the host knows, as a multiplication: a GPU has no integer divider.
//
// Kernels use it to split a flat index into digits, the fastest first.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/index.h"

namespace tileconv::cuda {

// Exact for every dividend that isn't negative. An empty axis counts as 1.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(Index value) : value_(std::max<Index>(value, 1)) {
    shift_ = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value_ - 1)));
    reciprocal_ = static_cast<std::uint64_t>(((Wide{1} << (63 + shift_)) + value_ - 1) / value_);
  }

  constexpr Index value() const { return value_; }

  // Returns the remainder, and leaves the quotient in `number`.
  constexpr Index take_digit(Index& number) const {
    const Wide product = Wide{static_cast<std::uint64_t>(number) * 2} * reciprocal_;
    const auto quotient = static_cast<Index>(static_cast<std::uint64_t>(product >> 64) >> shift_);
    const Index digit = number - quotient * value_;
    number = quotient;
    return digit;
  }

 private:
  using Wide = __uint128_t;
  Index value_ = 1;
  std::uint64_t reciprocal_ = std::uint64_t{1} << 63;
  int shift_ = 0;
};

// The same in three instructions, for indices within a tile: dividend * value must be under 2^31.
class SmallDivisor {
 public:
  SmallDivisor() = default;
  explicit SmallDivisor(int value)
      : value_(std::max(value, 1)),
        reciprocal_(static_cast<std::uint32_t>(ceil_div(Index{1} << 31, value_))) {}

  constexpr int value() const { return value_; }

  constexpr int take_digit(int& number) const {
    const std::uint64_t doubled = static_cast<std::uint32_t>(number) * 2U;
    const auto quotient = static_cast<int>(doubled * reciprocal_ >> 32);
    const int digit = number - quotient * value_;
    number = quotient;
    return digit;
  }

 private:
  int value_ = 1;
  std::uint32_t reciprocal_ = std::uint32_t{1} << 31;
};

}  // namespace tileconv::cuda
