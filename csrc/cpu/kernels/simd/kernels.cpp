// Fills the Kernels tables of one instruction set.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/simd/copy.h"
#include "cpu/kernels/simd/dot_products.h"
#include "cpu/kernels/simd/multiply.h"
#include "cpu/kernels/simd/panels.h"
#include "cpu/kernels/simd/sliding_window.h"
#include "cpu/kernels/simd/sparse.h"
#include "cpu/kernels/simd/weight_stationary.h"
#include "cpu/kernels/simd/winograd.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu::TILECONV_TARGET {

extern const StencilKernels kFloatStencils, kDoubleStencils;
extern const PoolKernels kFloatPools, kDoublePools;

namespace {

// Steps that are summed in registers before they join c. This keeps their part of b in L1, and
// rounding errors grow far more slowly than in one long sum.
constexpr Index kStepsInRegisters = 288;

template <class T>
void multiply_steps(const Product& product, bool slides) {
  if (slides)
    return multiply_sliding_window<T>(product, std::make_integer_sequence<int, kMostSlidingRows>{});
  if (product.a_has_lanes) return multiply_block<T, true>(product);
  if constexpr (kIsSingle<T>) {
    constexpr Index kLeastSums = 4 * kTileRows * kTileColumns;  // To be worth a look at the steps.
    const Index advance =
        product.row_count * product.column_count < kLeastSums ? 0 : even_advance<T>(product);
    if (advance == 1) return multiply_block<T, false, 1>(product);
    if (advance == kLanes<T>) return multiply_block<T, false, kLanes<T>>(product);
  }
  multiply_block<T, false>(product);
}

// The pieces of steps hold whole runs, or lie within one.
template <class T>
void multiply(const Product& product) {
  if (product.row_count == 0 || product.column_count == 0) return;
  if constexpr (kSparseColumns > 0) {
    if (product.zeros != Zeros::multiplied && product.step_count > 0)
      return multiply_sparse<T>(product);
  }
  const bool slides = product.column_count == 1 && product.row_run >= kLeastSlidingRows &&
                      product.step_run >= kLeastSlidingSteps;
  if (slides) note("sliding window");
  if (weights_can_stay<T>(product)) {
    note("weight stationary");
    return multiply_weight_stationary<T>(product);
  }
  if (product.step_count <= kStepsInRegisters) return multiply_steps<T>(product, slides);
  const Index run = product.step_run;
  const bool long_runs = run > kStepsInRegisters;
  const EvenPieces pieces = long_runs
                                ? EvenPieces(run, kStepsInRegisters)
                                : EvenPieces(product.step_count / run, kStepsInRegisters / run);
  Product piece = product;
  piece.streams = false;  // The next piece reads c.
  for (Index done = 0; done < product.step_count; done += piece.step_count) {
    piece.steps = product.steps + done;
    piece.step_count = long_runs ? pieces.at(done % run) : pieces.at(done / run) * run;
    piece.step_run = smaller(run, piece.step_count);
    piece.moments = done + piece.step_count == product.step_count ? product.moments : nullptr;
    multiply_steps<T>(piece, slides);
    piece.start = Start::previous;
  }
}

template <class T>
TILECONV_INLINE Vector<T> sum_of_row(const T* first, Index terms, Index stride) {
  constexpr int kChains = 4;  // Hides the latency of an addition.
  Vector<T> chains[kChains] = {};
  Index term = 0;
  for (; term + kChains <= terms; term += kChains) {
    TILECONV_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] += load(first + (term + i) * stride);
  }
  for (; term < terms; ++term) chains[0] += load(first + term * stride);
  return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

template <class T>
void add_rows(const void* rows, Index count, Index stride, void* to, Index vectors) {
  for (Index at = 0; at < vectors * kLanes<T>; at += kLanes<T>) {
    T* const total = static_cast<T*>(to) + at;
    store(total, load(total) + sum_of_row(static_cast<const T*>(rows) + at, count, stride));
  }
}

// Each axis has a sum of its own, since rounding errors grow with the length of one.
template <class T, int kAxesLeft>
TILECONV_INLINE Vector<T> sum_of_box(const T* first, const Index* size, const Index* stride) {
  if constexpr (kAxesLeft == 1) {
    return sum_of_row(first, *size, *stride);
  } else {
    Vector<T> total{};
    for (Index i = 0; i < *size; ++i)
      total += sum_of_box<T, kAxesLeft - 1>(first + i * *stride, size + 1, stride + 1);
    return total;
  }
}

template <class T>
void add_box(const void* first, const Index* size, const Index* stride, void* to) {
  T* const total = static_cast<T*>(to);
  store(total, load(total) + sum_of_box<T, 4>(static_cast<const T*>(first), size, stride));
}

template <class T>
void add_lanes(const void* vectors, void* to, Index count) {
  for (Index i = 0; i < count; ++i) {
    static_cast<T*>(to)[i] += sum_of_lanes<T>(load(static_cast<const T*>(vectors) + i * kLanes<T>));
  }
}

template <class T>
bool all_finite(const void* vectors, Index count) {
  decltype(Vector<T>{} != 0) faults{};
  for (Index i = 0; i < count; ++i)
    faults |= load(static_cast<const T*>(vectors) + i * kLanes<T>) * T{0} != 0;
  return sum_of_lanes<T>(__builtin_convertvector(faults, Vector<T>)) == 0;
}

template <class T>
double spin_fma(Index rounds) {
  constexpr int kChains = kVectorRegisters - 4;
  volatile T opaque = 0.5;  // The compiler can neither fold the loop nor drop it.
  const Vector<T> half = splat<T>(opaque);
  Vector<T> chains[kChains];
  TILECONV_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = splat<T>(opaque);
  for (Index round = 0; round < rounds; ++round) {
    TILECONV_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = fma(chains[i], half, half);
  }
  TILECONV_UNROLL
  for (int i = 0; i < kChains; ++i) {
    for (int lane = 0; lane < kLanes<T>; ++lane) opaque = chains[i][lane];
  }
  return 2.0 * static_cast<double>(rounds) * kChains * kLanes<T>;
}

template <class T, class Stored>
constexpr void add_format(Kernels& kernels, DType dtype) {
  kernels.load[static_cast<int>(dtype)] = kCopyKernels<T, Stored, T>;
  kernels.store[static_cast<int>(dtype)] = kCopyKernels<T, T, Stored>;
  kernels.dot_products[static_cast<int>(dtype)] = dot_products<T, Stored>;
}

template <class T, int kCount = kSide - 1>
constexpr void add_transforms(Kernels& kernels) {
  kernels.output_transforms[kCount] = kTransformKernels<T, kCount, false>;
  kernels.weight_transforms[kCount] = kTransformKernels<T, kCount, true>;
  if constexpr (kCount > 2) add_transforms<T, kCount - 1>(kernels);
}

template <class T>
constexpr Kernels make_kernels(DType dtype) {
  Kernels kernels{};
  kernels.dtype = dtype;
  kernels.lanes = kLanes<T>;
  kernels.tile_rows = kTileRows;
  kernels.tile_columns = kTileColumns;
  kernels.multiply = multiply<T>;
  kernels.sparse_columns = kSparseColumns;
  kernels.paired_columns = kPairedColumns;
  kernels.add_rows = add_rows<T>;
  kernels.add_lanes = add_lanes<T>;
  kernels.all_finite = all_finite<T>;
  kernels.add_box = add_box<T>;
  kernels.zero = zero<T>;
  add_format<T, T>(kernels, dtype);
  if constexpr (sizeof(T) == sizeof(float)) {
    add_format<T, BFloat16>(kernels, DType::bfloat16);
    add_format<T, Float16>(kernels, DType::float16);
  }
  kernels.multiply_panels = multiply_panels<T>;
  kernels.mark_equal = mark_equal<T>;
  kernels.expand_input = expand<T, InputRule<T>>;
  add_transforms<T>(kernels);
  kernels.stencils = sizeof(T) == sizeof(float) ? &kFloatStencils : &kDoubleStencils;
  kernels.pools = sizeof(T) == sizeof(float) ? &kFloatPools : &kDoublePools;
  kernels.spin_fma = spin_fma<T>;
  return kernels;
}

}  // namespace

// Filled at compile time: a constructor would run at load, also on a CPU without these
// instructions.
extern const InstructionSet kInstructionSet;
constinit const InstructionSet kInstructionSet = {make_kernels<float>(DType::float32),
                                                  make_kernels<double>(DType::float64)};

}  // namespace tileconv::cpu::TILECONV_TARGET
