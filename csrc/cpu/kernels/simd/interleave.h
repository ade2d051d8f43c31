// Transposes 2, 4 or 8 channels that lie side by side in memory, as those of narrow groups do. A
// square transposition would leave most of its lanes empty.
#pragma once

#include "cpu/kernels/simd/convert.h"
#include "cpu/kernels/simd/transpose.h"

namespace tileconv::cpu::TILECONV_TARGET {

struct EvenAndOdd {
  static constexpr int source(int lane, int high) { return 2 * lane + high; }
};

template <class T, class From>
TILECONV_INLINE Vector<T> load_up_to(const From* from, Index count) {
  if (count >= kLanes<T>) return load(from);
  return count > 0 ? load_first(from, count) : Vector<T>{};
}

template <class T, class To>
TILECONV_INLINE void store_up_to(To* to, Vector<T> value, Index count) {
  if (count >= kLanes<T>) {
    store(to, value);
  } else if (count > 0) {
    store_first(to, value, count);
  }
}

// Moves `count` positions, a vector's worth at most, between kWays planes and one run.
template <class T, int kWays, bool kToPlanes, class From, class To>
TILECONV_INLINE void interleave_vector(const From* from, To* to, Index plane_stride, Index count) {
  constexpr int kWidth = kLanes<T>;
  constexpr std::make_integer_sequence<int, kWidth> kAll;
  Vector<T> now[kWays];
  TILECONV_UNROLL
  for (int i = 0; i < kWays; ++i) {
    now[i] = kToPlanes ? load_up_to<T>(from + i * kWidth, count * kWays - i * kWidth)
                       : load_up_to<T>(from + i * plane_stride, count);
  }
  TILECONV_UNROLL
  for (int round = 1; round < kWays; round *= 2) {
    Vector<T> next[kWays];
    TILECONV_UNROLL
    for (int i = 0; i < kWays / 2; ++i) {
      if constexpr (kToPlanes) {
        next[i] = shuffle<EvenAndOdd, 0>(now[2 * i], now[2 * i + 1], kAll);
        next[i + kWays / 2] = shuffle<EvenAndOdd, 1>(now[2 * i], now[2 * i + 1], kAll);
      } else {
        next[2 * i] = shuffle<Interleave<kWidth, kWidth>, 0>(now[i], now[i + kWays / 2], kAll);
        next[2 * i + 1] = shuffle<Interleave<kWidth, kWidth>, 1>(now[i], now[i + kWays / 2], kAll);
      }
    }
    __builtin_memcpy(now, next, sizeof(now));
  }
  TILECONV_UNROLL
  for (int i = 0; i < kWays; ++i) {
    if constexpr (kToPlanes) {
      store_up_to<T>(to + i * plane_stride, now[i], count);
    } else {
      store_up_to<T>(to + i * kWidth, now[i], count * kWays - i * kWidth);
    }
  }
}

template <class T, int kWays, bool kToPlanes, class From, class To>
TILECONV_INLINE void interleave(const From* from, To* to, Index plane_stride, Index positions) {
  for (; positions >= kLanes<T>; positions -= kLanes<T>) {
    interleave_vector<T, kWays, kToPlanes>(from, to, plane_stride, kLanes<T>);
    from += kLanes<T> * (kToPlanes ? kWays : 1);
    to += kLanes<T> * (kToPlanes ? 1 : kWays);
  }
  if (positions > 0) interleave_vector<T, kWays, kToPlanes>(from, to, plane_stride, positions);
}

// Reads every second element, and none after the last of them.
template <class T, class From, class To>
TILECONV_INLINE void copy_even(const From* from, To* to, Index count) {
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  for (; count > 0; count -= kLanes<T>, from += 2 * kLanes<T>, to += kLanes<T>) {
    const Vector<T> low = load_up_to<T>(from, 2 * count - 1);
    const Vector<T> high = load_up_to<T>(from + kLanes<T>, 2 * count - 1 - kLanes<T>);
    store_up_to<T>(to, shuffle<EvenAndOdd, 0>(low, high, kAll), count);
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
