// The implicit GEMM as plain values: its matrices, tiles and grid.
//
// The patch matrix of a tensor has a row for each output position of the batch, and a column for
// each tap and channel of one group. It is never stored: tiles of it are gathered into shared
// memory. Each tap's channels are padded with zeros to whole chunks, so a chunk has a single tap.
//
//   correlate   y = patches(x) * packed weights      sums over columns
//   reduce      w = patches(x)^T * y                 sums over rows
//
// In both, y is the patch matrix of a 1x1 kernel.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/convolution.h"
#include "cuda/divisor.h"
#include "cuda/partial_sums.h"

namespace tileconv::cuda {

// Four warps leave each thread the registers for a 64x64 warp tile, which halves the reads of
// shared memory for each product, against 32x32.
inline constexpr int kGemmThreads = 128;
// A block's result is kTileHeight rows (correlate) or columns (reduce) of patches(x), by `width`
// output channels.
inline constexpr int kTileHeight = 128;
// The length of one step along the sum. Its 64 bytes are two sectors, and two mma.
inline constexpr int kStepChunks = 4;

struct GemmVariant {
  DType dtype = DType::float32;
  bool tensor_cores = false;
  int width = 0;

  bool operator==(const GemmVariant&) const = default;
};

// Every variant that is compiled, each kind from narrow to wide. Width 16 serves groups and last
// layers. Without tensor cores, 64 is already 8x8 sums a thread. bfloat16 FMA is for sm_75.
inline constexpr std::array<GemmVariant, 13> kGemmVariants = {{
    {DType::float32, false, 16},
    {DType::float32, false, 64},
    {DType::float64, false, 32},
    {DType::bfloat16, false, 32},
    {DType::float32, true, 16},
    {DType::float32, true, 64},
    {DType::float32, true, 128},
    {DType::bfloat16, true, 16},
    {DType::bfloat16, true, 64},
    {DType::bfloat16, true, 128},
    {DType::float16, true, 16},
    {DType::float16, true, 64},
    {DType::float16, true, 128},
}};

bool uses_tensor_cores(DType dtype, const Options& options);
// It depends on the channels alone, so all phases of a problem agree.
GemmVariant choose_gemm_variant(const Problem& problem, const Options& options);

struct Patches {
  const void* data = nullptr;
  Index rows = 0;
  Index chunks = 0;    // In a row.
  Index channels = 0;  // In a group.
  Divisor chunks_per_tap;
  std::array<Divisor, kAxes> outputs;
  std::array<Divisor, kAxes> kernel;
  Extents input{}, stride{}, dilation{}, pad{};
  ActivationStrides strides;
  bool whole_chunks = false;  // A chunk is one aligned access.
};

// What both primitives share. A block's index has the digits: channel tile, group, and the rest.
struct GemmGrid {
  Patches x, y;
  Divisor channel_tiles, groups;
  Index blocks = 0;
};

struct GemmCorrelation : GemmGrid {
  Index steps = 0;
  // The packed weights: for each output channel, a row like those of patches(x), of whole steps.
  const void* weights = nullptr;
  Index weight_bytes = 0;
  const void* bias = nullptr;
};

struct GemmReduction : GemmGrid {
  Divisor column_tiles;
  Index steps = 0;  // Of all splits together.
  PartialSums sums;
};

GemmCorrelation plan_gemm_correlation(const Problem& problem, int width, const void* x,
                                      const void* y);
GemmReduction plan_gemm_reduction(const Problem& problem, int width, const void* x, const void* y);

}  // namespace tileconv::cuda
