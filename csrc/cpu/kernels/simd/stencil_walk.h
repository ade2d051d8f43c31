// The stencil kernels for a Stencil that `walks`: see stencil.h. Sixteen registers hold so short a
// ribbon that finding its runs takes as long as their terms. Here all weights, or their sums, stay
// in the registers instead, and the outputs pass through three more.
#pragma once

#include "cpu/kernels/simd/lanes.h"
#include "cpu/kernels/simd/multiply.h"
#include "cpu/kernels/stencil.h"

namespace tileconv::cpu::TILECONV_TARGET {

// One row of one block. Input i meets the outputs i, i - 1 and i - 2.
template <class T>
struct StencilWalk {
  const T* in[kWalkedTaps];  // Input 0 of each run that the row takes.
  T* weights[kWalkedTaps];
  T *out, *bias;
  Index in_step, weight_step, out_step;
  Index outputs, first_inside, end_inside;
  const char* line;  // To request. Each input moves it on by `pace` bytes.
  Index pace;
};

template <class T, int kRuns, class Lanes>
TILECONV_INLINE void correlate_walk(const StencilWalk<T>& walk, Lanes lanes) {
  using V = Vector<T>;
  V weights[kRuns][kWalkedTaps];
  TILECONV_UNROLL
  for (int i = 0; i < kRuns * kWalkedTaps; ++i) {
    const int run = i / kWalkedTaps, tap = i % kWalkedTaps;
    weights[run][tap] = load(walk.weights[run] + tap * walk.weight_step);
  }
  V newer = load(walk.bias), older = newer;
  Index at = 0;
  const char* line = walk.line;
  // Returns the output that this input completes.
  const auto take_input = [&](bool is_inside) TILECONV_INLINED {
    V fresh = load(walk.bias);
    TILECONV_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (!is_inside) continue;
      const V input = loaded_once<kWalkedTaps>(lanes.load(walk.in[run] + at));
      older = fma(input, weights[run][2], older);
      newer = fma(input, weights[run][1], newer);
      fresh = fma(input, weights[run][0], fresh);
    }
    const V complete = older;
    older = newer;
    newer = fresh;
    at += walk.in_step;
    __builtin_prefetch(line, 0, 2);
    line += walk.pace;
    return complete;
  };
  const auto is_inside = [&](Index i) { return i >= walk.first_inside && i < walk.end_inside; };
  take_input(is_inside(0));
  take_input(is_inside(1));
  T* out = walk.out;
  Index i = kWalkedTaps - 1;
  if (i >= walk.first_inside) {
    for (; i < walk.end_inside; ++i, out += walk.out_step) lanes.store(out, take_input(true));
  }
  for (; i < walk.outputs + kWalkedTaps - 1; ++i, out += walk.out_step)
    lanes.store(out, take_input(is_inside(i)));
}

// Outputs beyond the ribbon count as zeros, which may turn an infinity into a NaN.
template <class T, int kRuns, class Lanes>
TILECONV_INLINE void reduce_walk(const StencilWalk<T>& walk, Lanes lanes) {
  using V = Vector<T>;
  V sums[kRuns][kWalkedTaps];
  TILECONV_UNROLL
  for (int i = 0; i < kRuns * kWalkedTaps; ++i) sums[i / kWalkedTaps][i % kWalkedTaps] = V{};
  V total{}, newer{}, older{};
  Index at = 0, in_out = 0;
  const char* line = walk.line;
  const auto take_input = [&](bool is_inside, bool has_output) TILECONV_INLINED {
    const V fresh = has_output ? lanes.load(walk.out + in_out) : V{};
    total += fresh;
    TILECONV_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (!is_inside) continue;
      const V input = loaded_once<kWalkedTaps>(lanes.load(walk.in[run] + at));
      sums[run][0] = fma(input, fresh, sums[run][0]);
      sums[run][1] = fma(input, newer, sums[run][1]);
      sums[run][2] = fma(input, older, sums[run][2]);
    }
    older = newer;
    newer = fresh;
    at += walk.in_step;
    __builtin_prefetch(line, 0, 2);
    line += walk.pace;
    in_out += walk.out_step;
  };
  Index i = 0;
  for (; i < walk.first_inside; ++i) take_input(false, i < walk.outputs);
  for (const Index end = smaller(walk.end_inside, walk.outputs); i < end; ++i)
    take_input(true, true);
  for (; i < walk.end_inside; ++i) take_input(true, false);
  for (; i < walk.outputs; ++i) take_input(false, true);
  TILECONV_UNROLL
  for (int k = 0; k < kRuns * kWalkedTaps; ++k) {
    T* const sum = walk.weights[k / kWalkedTaps] + k % kWalkedTaps * walk.weight_step;
    store(sum, load(sum) + sums[k / kWalkedTaps][k % kWalkedTaps]);
  }
  store(walk.bias, load(walk.bias) + total);
}

template <class T, bool kReduces, int kRuns = kWalkedTaps, class Lanes>
TILECONV_INLINE void walk_row(const StencilWalk<T>& walk, int runs, Lanes lanes) {
  if constexpr (kRuns > 1) {
    if (runs < kRuns) return walk_row<T, kReduces, kRuns - 1>(walk, runs, lanes);
  }
  kReduces ? reduce_walk<T, kRuns>(walk, lanes) : correlate_walk<T, kRuns>(walk, lanes);
}

template <class T, bool kReduces, class Lanes>
void walk_block(const Stencil& given, Index block, Lanes lanes) {
  const Stencil stencil = given;  // Stores could alias the original.
  const auto first_of = [block](const StencilOperand& operand) {
    return static_cast<T*>(operand.data) + block * operand.block_stride;
  };
  const std::uint32_t inside = stencil.runs->inside;
  const Index first_inside = inside == 0 ? 0 : __builtin_ctz(inside);
  const Index end_inside = inside == 0 ? 0 : 32 - __builtin_clz(inside);
  const T* in = first_of(stencil.in);
  T *out = first_of(stencil.out), *const weights = first_of(stencil.weights);
  Prefetch* const prefetch = stencil.traffic.prefetch;
  const Index due = has_work(prefetch) ? lines_due(prefetch, stencil.ribbon_fmas) : 0;
  const Index paced = smaller(due, stencil.outputs);
  StencilWalk<T> walk{.bias = first_of(stencil.bias),
                      .in_step = stencil.in.step,
                      .weight_step = stencil.weights.step,
                      .out_step = stencil.out.step,
                      .outputs = stencil.outputs,
                      .first_inside = first_inside,
                      .pace = paced * kCacheLine / stencil.outputs};
  for (Index ribbon = 0; ribbon < stencil.ribbons; ++ribbon) {
    for (const StencilRow* row = stencil.rows; row != stencil.rows_end; ++row) {
      walk.line = take_lines(prefetch, due, paced, weights);
      // The runs inside the input are neighbours. Without any, all inputs count as padding.
      const bool has_runs = row->tap_rows != 0;
      const int first = has_runs ? __builtin_ctzll(row->tap_rows) : 0;
      const int runs = has_runs ? 64 - __builtin_clzll(row->tap_rows) - first : 1;
      TILECONV_UNROLL
      for (int i = 0; i < kWalkedTaps; ++i) {
        const TapRun& run = stencil.runs[first + (i < runs ? i : 0)];
        walk.in[i] = in + (row->in + run.in);
        walk.weights[i] = weights + run.weights;
      }
      walk.out = out + row->out;
      walk.end_inside = has_runs ? end_inside : 0;
      walk_row<T, kReduces>(walk, runs, lanes);
      if (kReduces || stencil.moments == nullptr) continue;
      VectorMoments<T> moments;  // The walk has no registers for them.
      for (Index r = 0; r < walk.outputs; ++r)
        moments.take(lanes.load(walk.out + r * walk.out_step));
      moments.add_to(stencil.moments, block);
    }
    in += stencil.outputs * stencil.in.step;
    out += stencil.outputs * stencil.out.step;
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
