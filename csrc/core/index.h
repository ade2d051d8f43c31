// The integer type of every size, stride and offset, and its arithmetic.
#pragma once

#include <cstdint>

namespace tileconv {

using Index = std::int64_t;

// These take a positive divisor, and a dividend of either sign.
constexpr Index floor_div(Index a, Index b) { return a / b - (a % b < 0 ? 1 : 0); }
constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace tileconv
