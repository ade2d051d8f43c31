// The implicit GEMM for the usual case: tensor cores, whole chunks on both sides, and few taps.
//
// It has the tiles, the packed weights and the order of sums of gemm_plan.h.
// But a row of patches(x) is just a pointer and a mask, and a chunk's tap an offset and a mask, so
// a copy takes one addition and one test. The masks have a bit for each position that the kernel
// spans along each axis.
#pragma once

#include <optional>

#include "cuda/gemm_plan.h"

namespace tileconv::cuda {

inline constexpr int kMaxMaskedTaps = 49;
// Every row lacks this bit, and only a tap beyond the kernel needs it.
inline constexpr std::uint32_t kNoTapBit = 1U << 31;

struct alignas(8) MaskedTap {
  int offset = 0;  // In bytes.
  std::uint32_t needs = kNoTapBit;
};

struct MaskedAxis {
  IntDivisor outputs;
  int input = 0, span = 0, stride = 0, pad = 0;
  int x_bytes = 0, y_bytes = 0;  // From one position to the next.
  std::uint32_t first_bit = 0;
};

struct MaskedGemm {
  const void* x = nullptr;
  const void* y = nullptr;
  Index x_image_bytes = 0, y_image_bytes = 0;
  std::array<MaskedAxis, kAxes> axes;
  bool has_depth = false;
  std::array<MaskedTap, kMaxMaskedTaps + 1> taps;
  IntDivisor chunks_per_tap;
  int rows = 0, in_channels = 0, out_channels = 0, steps = 0;
  IntDivisor channel_tiles, groups;
  Index blocks = 0;
};

struct MaskedCorrelation : MaskedGemm {
  const void* weights = nullptr;
  const void* bias = nullptr;
};

struct MaskedReduction : MaskedGemm {
  IntDivisor column_tiles;
  PartialSums sums;
};

// The general plan in these terms. Nothing if it isn't the usual case, or if an int is too small.
std::optional<MaskedCorrelation> mask_gemm(const GemmCorrelation& plan, const GemmVariant& variant,
                                           const Options& options);
std::optional<MaskedReduction> mask_gemm(const GemmReduction& plan, const GemmVariant& variant,
                                         const Options& options);

}  // namespace tileconv::cuda
