// Rows have different zeros, so few of them can share a load of b. Those many loads keep pace with
// the FMAs only from L1. So b is copied there a panel at a time, and all rows pass over each panel.
#include "cpu/kernels/simd/sparse.h"

#include <type_traits>

#include "cpu/kernels/simd/functions.h"
#include "cpu/kernels/simd/multiply.h"
#include "cpu/runtime/trace.h"

#if TILECONV_SKIPS_ZEROS

namespace tileconv::cpu::TILECONV_TARGET {
namespace {

using StepMask = std::uint64_t;  // A bit for each step of a panel.
static_assert(kSparseSteps == 8 * sizeof(StepMask));
constexpr Index kRowsOfMoments = 16;  // That are summed before they join the others.

template <class T>
TILECONV_INLINE StepMask nonzero_lanes(Vector<T> value) {
#if defined(TILECONV_AVX512)
  __mmask16 mask;
  if constexpr (kIsSingle<T>)
    mask = _mm512_cmp_ps_mask(value, Vector<T>{}, _CMP_NEQ_UQ);
  else
    mask = _mm512_cmp_pd_mask(value, Vector<T>{}, _CMP_NEQ_UQ);
  // GCC 12 may spill just the 16 bits of a comparison, and then load 64. So it must not widen them.
  StepMask bits;
  asm("kmovw %1, %k0" : "=r"(bits) : "k"(mask));
  return bits;
#else
  if constexpr (kIsSingle<T>)
    return _mm256_movemask_ps(__builtin_bit_cast(Vector<T>, value != 0));
  else
    return _mm256_movemask_pd(__builtin_bit_cast(Vector<T>, value != 0));
#endif
}

template <class T, int kColumns>
struct SparsePanel {
  using Sums = Vector<T>[kColumns];

  TILECONV_INLINE explicit SparsePanel(const Product& product) {
    Sums faults = {};
    const T* b[kColumns];
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j)
      b[j] = static_cast<const T*>(product.b) + product.columns[j].in;
    for (Index s = 0; s < product.step_count; ++s) {
      const Index at = product.steps[s].b;
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        vectors[s][j] = loaded_once<2>(load(b[j] + at));
        faults[j] = fma(vectors[s][j], Vector<T>{}, faults[j]);
      }
    }
    TILECONV_UNROLL
    for (int j = 1; j < kColumns; ++j) faults[0] += faults[j];
    forced =
        nonzero_lanes<T>(faults[0]) == 0 ? 0 : ~StepMask{0} >> (kSparseSteps - product.step_count);
  }

  // Adds the terms of these steps to one row or two. A row's factors lie kStride apart, and the
  // second row's follow the first's.
  template <Index kStride, class... Rows>
  TILECONV_INLINE void add_terms(StepMask steps, const T* factors, Rows&... sums) const {
    for (; steps != 0; steps &= steps - 1) {
      const StepMask s = _tzcnt_u64(steps);
      const Vector<T>* const b = pinned(&vectors[s][0]);
      const Vector<T> a[2] = {splat(factors[s * kStride]),
                              splat(factors[s * kStride + sizeof...(sums) - 1])};
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const Vector<T> shared = loaded_once<sizeof...(sums)>(b[j]);
        int row = 0;
        ((sums[j] = fma(a[row++], shared, sums[j])), ...);
      }
    }
  }

  Sums vectors[kSparseSteps];
  StepMask forced;  // All steps, if a zero could meet a NaN or an infinity. Otherwise none.
};

template <class T, int kColumns>
TILECONV_INLINE void finish_row(const Product& product, Index row, Vector<T> (&sums)[kColumns]) {
  T* const c = static_cast<T*>(product.c) + product.rows[row].out;
  const auto finish = [&](auto start, bool streams) TILECONV_INLINED {
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      T* const at = c + product.columns[j].out;
      sums[j] += start(at, j);
      streams ? store_or_stream<kColumns>(at, sums[j], true) : store(at, sums[j]);
    }
  };
  if (product.start == Start::previous)
    return finish([](const T* at, int) { return load(at); }, false);
  const auto start = [&](const T*, int j) {
    const T* const bias = static_cast<const T*>(product.bias);
    return product.start == Start::zero ? Vector<T>{} : load(bias + j * product.bias_stride);
  };
  product.streams ? finish(start, true) : finish(start, false);
}

// Copies what a row takes from a, and returns its mask.
template <class T>
TILECONV_INLINE StepMask gather_steps(const Product& product, Index row, T* factors) {
  const T* const a = static_cast<const T*>(product.a) + product.rows[row].in;
  StepMask mask = 0;
  TILECONV_UNROLL
  for (Index s = 0; s < kSparseSteps; s += kLanes<T>) {
    if (s >= product.step_count) break;
    const Vector<T> value = load(a + product.steps[s].a);
    store(factors + s, value);
    mask |= nonzero_lanes<T>(value) << s;
  }
  return mask;
}

// Each row by itself, so that equal rows give equal bits.
template <class T, int kColumns>
void multiply_along_steps(const Product& given) {
  const Product product = given;  // Stores could alias the original.
  const SparsePanel<T, kColumns> panel(product);
  alignas(kVectorBytes) T factors[2][kSparseSteps];
  // A row ahead, so that the FMAs go on while it waits for L2.
  StepMask next = gather_steps(product, 0, factors[0]);
  for (Index first = 0; first < product.row_count; first += kRowsOfMoments) {
    VectorMoments<T> moments[kColumns];
    for (Index row = first; row < smaller(first + kRowsOfMoments, product.row_count); ++row) {
      const StepMask steps = next | panel.forced;
      if (row + 1 < product.row_count) next = gather_steps(product, row + 1, factors[~row & 1]);
      prefetch_ahead(product.prefetch, product.step_count * kColumns);
      Vector<T> sums[kColumns];
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) sums[j] = Vector<T>{};
      panel.template add_terms<1>(steps, pinned(&factors[row & 1][0]), sums);
      finish_row<T>(product, row, sums);
      if (product.moments == nullptr) continue;
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) moments[j].take(sums[j]);
    }
    if (product.moments == nullptr) continue;
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) moments[j].add_to(product.moments, j);
  }
}

// Copies what a vector of neighbouring rows takes from a, and returns the mask of each row.
template <class T>
TILECONV_INLINE auto gather_rows(const Product& product, Index first_row, Vector<T>* factors) {
  using Bits = Vector<std::conditional_t<kIsSingle<T>, std::uint32_t, std::uint64_t>>;
  constexpr Index kBits = 8 * sizeof(T);
  const T* const a = static_cast<const T*>(product.a) + product.rows[first_row].in;
  Vector<StepMask, kLanes<T>> masks{};
  for (Index low = 0; low < product.step_count; low += kBits) {
    Bits bits{};  // Each lane shifts in those of its own row.
#pragma GCC unroll 4
    for (Index s = smaller(product.step_count, low + kBits) - 1; s >= low; --s) {
      factors[s] = load(a + product.steps[s].a);
      bits = bits + bits - __builtin_bit_cast(Bits, factors[s] != 0);
    }
    masks |= __builtin_convertvector(bits, decltype(masks)) << low;
  }
  return masks;
}

// Two neighbours share the loads of the steps that both take.
template <class T, int kColumns>
void multiply_along_rows(const Product& given) {
  const Product product = given;
  const SparsePanel<T, kColumns> panel(product);
  Vector<T> factors[kSparseSteps];
  for (Index first = 0; first < product.row_count; first += kLanes<T>) {
    const auto masks = gather_rows<T>(product, first, factors);
    for (Index r = 0; r < kLanes<T>; r += 2) {
      prefetch_ahead(product.prefetch, 2 * product.step_count * kColumns);
      Vector<T> even[kColumns], odd[kColumns];
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) even[j] = odd[j] = Vector<T>{};
      const T* const own = pinned(reinterpret_cast<const T*>(factors) + r);
      const StepMask both = masks[r] & masks[r + 1];
      panel.template add_terms<kLanes<T>>(both, own, even, odd);
      // Forced steps change no order, and so no sum that stays finite.
      panel.template add_terms<kLanes<T>>((masks[r] | panel.forced) ^ both, own, even);
      panel.template add_terms<kLanes<T>>((masks[r + 1] | panel.forced) ^ both, own + 1, odd);
      finish_row<T>(product, first + r, even);
      finish_row<T>(product, first + r + 1, odd);
    }
  }
}

// For a product of one panel.
template <class T, int kColumns = kSparseColumns>
void multiply_sparse_panel(const Product& product) {
  if constexpr (kColumns > 1) {
    if (product.column_count < kColumns) return multiply_sparse_panel<T, kColumns - 1>(product);
  }
  if constexpr (kColumns <= kPairedColumns) {
    if (product.zeros == Zeros::along_rows) return multiply_along_rows<T, kColumns>(product);
  }
  multiply_along_steps<T, kColumns>(product);
}

}  // namespace

template <class T>
void multiply_sparse(const Product& product) {
  const bool in_rows = product.zeros == Zeros::along_rows;
  note(in_rows ? "zeros along rows" : "zeros along steps");
  const Index unit = in_rows ? 1 : kLanes<T>;
  const EvenPieces columns(product.column_count, in_rows ? kPairedColumns : kSparseColumns);
  const EvenPieces steps(product.step_count / unit, kSparseSteps / unit);
  for (Index j = 0; j < product.column_count; j += columns.at(j)) {
    Product piece = product;
    piece.columns += j;
    piece.column_count = columns.at(j);
    if (piece.start == Start::column_bias)
      piece.bias = static_cast<const T*>(product.bias) + j * product.bias_stride;
    for (Index done = 0; done < product.step_count; done += piece.step_count) {
      piece.steps = product.steps + done;
      piece.step_count = steps.at(done / unit) * unit;
      const bool is_last = done + piece.step_count == product.step_count;
      piece.moments = is_last && product.moments != nullptr
                          ? static_cast<T*>(product.moments) + 2 * j * kLanes<T>
                          : nullptr;
      multiply_sparse_panel<T>(piece);
      piece.start = Start::previous;
    }
  }
}

template void multiply_sparse<float>(const Product&);
template void multiply_sparse<double>(const Product&);

}  // namespace tileconv::cpu::TILECONV_TARGET

#endif
