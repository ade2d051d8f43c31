// Whole vectors and the partial one that ends a row, with one interface, so that a loop's body is
// written once.
#pragma once

#include "cpu/kernels/simd/convert.h"
#include "cpu/kernels/simd/inlining.h"

namespace tileconv::cpu::TILECONV_TARGET {

template <class T>
struct AllLanes {
  TILECONV_INLINE Vector<T> load(const T* from) const { return read<Vector<T>>(from); }
  TILECONV_INLINE void store(T* to, Vector<T> value) const { write(to, value); }
  TILECONV_INLINE Vector<T> only(Vector<T> value) const { return value; }
};

template <class T>
struct FirstLanes {
  Index count;  // May be more than a vector has.

  TILECONV_INLINE Vector<T> load(const T* from) const {
    return count < kLanes<T> ? load_first(from, count) : read<Vector<T>>(from);
  }
  TILECONV_INLINE void store(T* to, Vector<T> value) const {
    count < kLanes<T> ? store_first(to, value, count) : write(to, value);
  }
  // Zeroes the other lanes.
  TILECONV_INLINE Vector<T> only(Vector<T> value) const {
    static constexpr T kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Vector<T>>(kNumbers) < static_cast<T>(count) ? value : 0;
  }
};

// It may lie beyond the tensor, where no pointer may point.
template <class T>
TILECONV_INLINE void prefetch(const T* near, Index elements) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(near) + elements * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tileconv::cpu::TILECONV_TARGET
