// Takes the moments of some results: see Product::moments.
#pragma once

#include "cpu/kernels/simd/convert.h"
#include "cpu/kernels/simd/inlining.h"

namespace tileconv::cpu::TILECONV_TARGET {

template <class T>
struct VectorMoments {
  Vector<T> sum{}, squares{};

  TILECONV_INLINE void take(Vector<T> value) {
    sum += value;
    squares = fma(value, value, squares);
  }
  TILECONV_INLINE void add_to(void* moments, Index column) const {
    T* const at = static_cast<T*>(moments) + 2 * column * kLanes<T>;
    store(at, load(at) + sum);
    store(at + kLanes<T>, load(at + kLanes<T>) + squares);
  }
};

}  // namespace tileconv::cpu::TILECONV_TARGET
