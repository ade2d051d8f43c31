// A Product of one vector of input channels and one of output channels. A register tile would have
// so few steps that starting and ending it took a third of the time. Here all of b stays in the
// registers while the rows pass by. The sums are the same.
#pragma once

#include "cpu/kernels/simd/multiply.h"

namespace tileconv::cpu::TILECONV_TARGET {

inline constexpr int kPassingRows = 6;  // Enough to hide the latency of an FMA.

template <class T>
TILECONV_INLINE bool weights_can_stay(const Product& product) {
  if (product.a_has_lanes || product.column_count != 1 || product.step_count != kLanes<T> ||
      product.row_count < kPassingRows || product.start != Start::zero ||
      product.moments != nullptr) {
    return false;
  }
  for (int s = 1; s < kLanes<T>; ++s) {
    if (product.steps[s].a != product.steps[0].a + s) return false;
  }
  return true;
}

template <class T>
void multiply_weight_stationary(const Product& given) {
  const Product product = given;  // Stores could alias the original.
  const T* const a = static_cast<const T*>(product.a) + product.steps[0].a;
  const T* const b = static_cast<const T*>(product.b) + product.columns[0].in;
  T* const c = static_cast<T*>(product.c) + product.columns[0].out;
  Vector<T> held[kLanes<T>];
  TILECONV_UNROLL
  for (int s = 0; s < kLanes<T>; ++s) {
    held[s] = loaded_once<kPassingRows>(load(b + product.steps[s].b));
  }
  for (Index first = 0; first < product.row_count; first += kPassingRows) {
    // The last rows overlap those before them.
    const Line* rows = product.rows + smaller(first, product.row_count - kPassingRows);
    prefetch_ahead(product.prefetch, kPassingRows * kLanes<T>);
    const T* passing[kPassingRows];
    TILECONV_UNROLL
    for (int r = 0; r < kPassingRows; ++r) passing[r] = pinned(a + rows[r].in);
    Vector<T> sums[kPassingRows] = {};
    TILECONV_UNROLL
    for (int s = 0; s < kLanes<T>; ++s) {
      TILECONV_UNROLL
      for (int r = 0; r < kPassingRows; ++r) sums[r] = fma(splat(passing[r][s]), held[s], sums[r]);
    }
    TILECONV_UNROLL
    for (int r = 0; r < kPassingRows; ++r) store(c + rows[r].out, sums[r]);
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
