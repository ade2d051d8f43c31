// Transposes a square of vectors in registers, at any width.
//
// Interleaving first transposes the small squares within each 16 bytes, where shuffles are
// cheapest. Rounds of swaps then move those squares across the diagonal.
#pragma once

#include <utility>

#include "cpu/kernels/simd/vector.h"

namespace tileconv::cpu::TILECONV_TARGET {

// A pattern maps a result lane to a lane of the two inputs laid end to end. Each makes two
// results, the low and the high one.
template <int kWidth, int kSpan>
struct Interleave {
  static constexpr int source(int lane, int high) {
    const int within = lane % kSpan;
    return lane - within + within / 2 + high * kSpan / 2 + (within % 2) * kWidth;
  }
};

template <int kWidth, int kSpan>
struct Swap {
  static constexpr int source(int lane, int high) {
    return ((lane & kSpan) != 0 ? kWidth + lane - kSpan : lane) + high * kSpan;
  }
};

template <class Pattern, int kHigh, class V, int... kLane>
TILECONV_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(kLane, kHigh)...);
#else
  constexpr decltype(a < b) kSources = {Pattern::source(kLane, kHigh)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}

// Shuffles each vector with the one kDistance after it.
template <class Pattern, int kDistance, class V, int kWidth>
TILECONV_INLINE void shuffle_pairs(V (&rows)[kWidth]) {
  constexpr std::make_integer_sequence<int, kWidth> kAll;
  TILECONV_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if ((i & kDistance) != 0) continue;
    const V low = shuffle<Pattern, 0>(rows[i], rows[i + kDistance], kAll);
    rows[i + kDistance] = shuffle<Pattern, 1>(rows[i], rows[i + kDistance], kAll);
    rows[i] = low;
  }
}

template <int kSpan, class V, int kWidth>
TILECONV_INLINE void swap_squares(V (&rows)[kWidth]) {
  if constexpr (kSpan < kWidth) {
    shuffle_pairs<Swap<kWidth, kSpan>, kSpan>(rows);
    swap_squares<2 * kSpan>(rows);
  }
}

template <class V, int kWidth>
TILECONV_INLINE void transpose(V (&rows)[kWidth]) {
  constexpr int kSpan = 16 * kWidth / kVectorBytes;
  if constexpr (kSpan == 4) shuffle_pairs<Interleave<kWidth, kSpan>, 2>(rows);
  shuffle_pairs<Interleave<kWidth, kSpan>, 1>(rows);
  swap_squares<kSpan>(rows);
}

}  // namespace tileconv::cpu::TILECONV_TARGET
