// The kernel of a PaddedStencil: see stencil.h. With the kernel's width, the stride and the
// distance between columns all fixed, its loop holds nothing but loads and FMAs.
#pragma once

#include "cpu/kernels/simd/finish.h"
#include "cpu/kernels/simd/lanes.h"
#include "cpu/kernels/simd/multiply.h"
#include "cpu/kernels/stencil.h"

namespace tileconv::cpu::TILECONV_TARGET {

inline constexpr Index kPanelWidth = kTileColumns * kLanes<float>;

// One vector of groups, for kOutputs columns of one row.
template <int kTaps, int kStride, int kOutputs>
TILECONV_INLINE void sum_ribbon(const float* in, Index row_stride, const float* weights, Index rows,
                                Vector<float> (&sums)[kOutputs]) {
  for (; rows > 0; --rows, in += row_stride, weights += kTaps * kPanelWidth) {
    Vector<float> taps[kTaps];
    TILECONV_UNROLL
    for (int k = 0; k < kTaps; ++k) taps[k] = loaded_once<2>(load(weights + k * kPanelWidth));
    TILECONV_UNROLL
    for (int i = 0; i < (kOutputs - 1) * kStride + kTaps; ++i) {
      const Vector<float> input = loaded_once<2>(load(in + i * kPanelWidth));
      TILECONV_UNROLL
      for (int k = 0; k < kTaps; ++k) {
        const int r = (i - k) / kStride;
        if (i >= k && (i - k) % kStride == 0 && r < kOutputs)
          sums[r] = fma(input, taps[k], sums[r]);
      }
    }
  }
}

template <int kTaps, int kStride, int kOutputs>
void run_padded_ribbons(const PaddedStencil& given) {
  const PaddedStencil s = given;  // Stores could alias the original.
  const auto* const bias = static_cast<const float*>(s.finish.bias);
  for (Index row = 0; row < s.rows; ++row) {
    const Index top = s.first_input_row + row * s.rows_between;
    const Index first_tap = top < 0 ? -top : 0;
    const Index tap_rows = smaller(s.kernel_rows, s.input_rows - top) - first_tap;
    const float* const in = s.in + (tap_rows > 0 ? top + first_tap : 0) * s.in_row_stride;
    const float* const weights = s.weights + (tap_rows > 0 ? first_tap : 0) * kTaps * kPanelWidth;
    for (Index column = 0; column < s.columns; column += kOutputs) {
      const Index outputs = smaller(kOutputs, s.columns - column);
      for (Index group = 0; group < s.groups; group += kLanes<float>) {
        Vector<float> sums[kOutputs];
        TILECONV_UNROLL
        for (int r = 0; r < kOutputs; ++r) sums[r] = load(bias + group);
        sum_ribbon<kTaps, kStride>(in + column * kStride * kPanelWidth + group, s.in_row_stride,
                                   weights + group, tap_rows, sums);
        clamp<float>(s.finish, sums);
        float* out = s.out + (row * s.columns + column) * s.out_stride + group;
        if (outputs == kOutputs && s.groups - group >= kLanes<float>) {
          TILECONV_UNROLL
          for (int r = 0; r < kOutputs; ++r, out = pinned(out + s.out_stride)) store(out, sums[r]);
          continue;
        }
        float spilled[kOutputs][kLanes<float>];
        TILECONV_UNROLL
        for (int r = 0; r < kOutputs; ++r) store(spilled[r], sums[r]);
        const FirstLanes<float> lanes{s.groups - group};
        for (Index r = 0; r < outputs; ++r) lanes.store(out + r * s.out_stride, load(spilled[r]));
      }
    }
  }
}

// Most maps are 7 or 8 times a power of two wide.
template <int kTaps, int kStride>
void run_padded_stencil(const PaddedStencil& stencil) {
  constexpr int kLong = kPaddedRibbon, kShort = kLong - 1;
  const auto ribbons = [&](Index length) { return (stencil.columns + length - 1) / length; };
  if (stencil.columns % kShort == 0 || ribbons(kShort) == ribbons(kLong)) {
    return run_padded_ribbons<kTaps, kStride, kShort>(stencil);
  }
  run_padded_ribbons<kTaps, kStride, kLong>(stencil);
}

}  // namespace tileconv::cpu::TILECONV_TARGET
