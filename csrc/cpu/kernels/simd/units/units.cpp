// Fills the tables of both units.
#include "cpu/kernels/simd/units/products.h"

namespace tileconv::cpu::TILECONV_TARGET {
namespace {

void add_sums(const void* rows, Index count, Index stride, void* to, Index vectors) {
  for (Index at = 0; at < vectors * kSumLanes; at += kSumLanes) {
    Floats total{};
    for (Index i = 0; i < count; ++i)
      total += load(static_cast<const float*>(rows) + i * stride + at);
    store(static_cast<float*>(to) + at, load(static_cast<float*>(to) + at) + total);
  }
}

constexpr Kernels kMoves = [] {
  constexpr auto kType = static_cast<int>(DType::bfloat16);
  Kernels kernels{};
  kernels.dtype = DType::bfloat16;
  kernels.lanes = 8;  // It only picks the kind of copy. With masks, even short runs beat elements.
  kernels.load[kType] = kernels.store[kType] = {move_rows<false>, move_transposed, move_scattered};
  kernels.zero = zero_rows;
  return kernels;
}();

}  // namespace

extern const UnitKernels kDotProducts, kAmx;

// AMD's Zen 4 and 5 start a VDPBF16PS as often as an FMA.
constinit const UnitKernels kDotProducts = {.name = "AVX512-BF16",
                                            .band = 1,
                                            .columns = kDotColumns,
                                            .least_depth = 2,
                                            .terms_in_fma = kDotTermsInFma,
                                            .slowdown = 1.15,
                                            .tile_bytes = 320 << 10,
                                            .moves = &kMoves,
                                            .multiply = multiply_by_dot_products,
                                            .interleave = interleave_terms,
                                            .add_rows = add_sums};

// A TDPBF16PS takes 16 cycles, or 32 FMAs. At that rate, the loads would outrun L2.
constinit const UnitKernels kAmx = {.name = "AMX",
                                    .band = kAmxBand,
                                    .columns = kAmxColumns,
                                    .least_depth = kMostDepth,
                                    .terms_in_fma = kAmxTermsInFma,
                                    .slowdown = 2,
                                    .tile_bytes = 640 << 10,
                                    .moves = &kMoves,
                                    .multiply = multiply_by_amx,
                                    .interleave = interleave_terms,
                                    .add_rows = add_sums};

}  // namespace tileconv::cpu::TILECONV_TARGET
