// Division by a number that the host knows, as a multiplication: a GPU has no integer divider.
//
// Kernels use it to split a flat index into digits, the fastest first.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/index.h"

namespace tileconv::cuda {

// The size of the fewest equal pieces of `total` that are no larger than `limit`.
constexpr Index even_piece(Index total, Index limit) {
  return total <= limit ? total : ceil_div(total, ceil_div(total, limit));
}

// Exact for every dividend that isn't negative. An empty axis counts as 1.
template <class Int, class Wide>
class BasicDivisor {
 public:
  BasicDivisor() = default;
  explicit BasicDivisor(Int value)
      : value_(std::max<Int>(value, 1)), shift_(std::bit_width(static_cast<Unsigned>(value_ - 1))) {
    reciprocal_ = static_cast<Unsigned>(((Wide{1} << (kBits - 1 + shift_)) + value_ - 1) / value_);
  }

  constexpr Int value() const { return value_; }

  // Returns the remainder, and leaves the quotient in `number`.
  constexpr Int take_digit(Int& number) const {
    const Wide product = Wide{static_cast<Unsigned>(number) * 2} * reciprocal_;
    const auto quotient = static_cast<Int>(static_cast<Unsigned>(product >> kBits) >> shift_);
    const Int digit = number - quotient * value_;
    number = quotient;
    return digit;
  }

 private:
  using Unsigned = std::make_unsigned_t<Int>;
  static constexpr unsigned kBits = 8 * sizeof(Int);
  Int value_ = 1;
  Unsigned reciprocal_ = Unsigned{1} << (kBits - 1);
  unsigned shift_ = 0;
};

// A digit takes about twenty instructions in 64 bits, and four in 32.
using Divisor = BasicDivisor<Index, __uint128_t>;
using IntDivisor = BasicDivisor<int, std::uint64_t>;

}  // namespace tileconv::cuda
