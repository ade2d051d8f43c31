// A Product whose rows and steps both run along `a`, as a depthwise layer's positions and taps do.
// Neighbouring steps then read nearly the same vectors, so a window of them slides through the
// registers: two loads a step, where the micro-kernel needs one for each row. The sums are the
// same.
#pragma once

#include <utility>

#include "cpu/kernels/simd/multiply.h"

namespace tileconv::cpu::TILECONV_TARGET {

// Each row has a sum and a place in the window. One more register holds b.
inline constexpr int kMostSlidingRows = kVectorRegisters / 2 - (kVectorRegisters > 16 ? 2 : 1);
// Fewer rows would wait for their FMAs, and fewer steps would not repay filling the window.
inline constexpr Index kLeastSlidingRows = 5;
inline constexpr Index kLeastSlidingSteps = 3;

template <class T, int kRows>
void sliding_window_tile(const Product& product, Index first_row) {
  using V = Vector<T>;
  const Line* rows = product.rows + first_row;
  const T* const a = static_cast<const T*>(product.a) + rows[0].in;
  const T* const b = static_cast<const T*>(product.b) + product.columns[0].in;
  V sums[kRows] = {};
  const Step* step = product.steps;
  const Step* const end = step + product.step_count;
  while (step != end) {
    const Step* const run_end = step + product.step_run;
    prefetch_ahead(product.prefetch, product.step_run * kRows);
    V window[kRows];
    TILECONV_UNROLL
    for (int r = 0; r < kRows - 1; ++r) window[r] = load(a + step->a + r * kLanes<T>);
    while (step != run_end) {
      // Unrolled for one turn of the window, so that nothing moves between registers.
      TILECONV_UNROLL
      for (int turn = 0; turn < kRows; ++turn) {
        window[(turn + kRows - 1) % kRows] = load(a + step->a + (kRows - 1) * kLanes<T>);
        const V factor = load(b + step->b);
        TILECONV_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] = fma(window[(turn + r) % kRows], factor, sums[r]);
        if (++step == run_end) break;
      }
    }
  }
  T* const c = static_cast<T*>(product.c) + product.columns[0].out;
  const Start start = product.start;
  const V bias = start == Start::column_bias ? load(static_cast<const T*>(product.bias)) : V{};
  TILECONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    T* const to = c + rows[r].out;
    store(to,
          start == Start::zero ? sums[r] : sums[r] + (start == Start::previous ? load(to) : bias));
  }
}

template <class T, int... kIndex>
void multiply_sliding_window(const Product& product,
                             std::integer_sequence<int, kIndex...> /*all*/) {
  static constexpr void (*kTable[])(const Product&,
                                    Index) = {sliding_window_tile<T, kIndex + 1>...};
  const EvenPieces rows(product.row_run, kMostSlidingRows);
  for (Index run = 0; run < product.row_count; run += product.row_run) {
    for (Index r = 0; r < product.row_run; r += rows.at(r))
      kTable[rows.at(r) - 1](product, run + r);
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
