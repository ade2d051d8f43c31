#include "cuda/gemm_plan.h"

#include <algorithm>

namespace tileconv::cuda {
namespace {

// It brought bfloat16 and TF32 to the tensor cores, and shared memory for the widest tile.
constexpr int kAmpere = 80;
constexpr int kWidestBeforeAmpere = 64;

Patches describe_patches(const Problem& problem, const void* data) {
  const Index chunks_per_tap = ceil_div(problem.in_channels, chunk_size(problem.dtype));
  Patches patches{.data = data,
                  .rows = problem.batch * volume(problem.extents(&Axis::output)),
                  .chunks = problem.taps() * chunks_per_tap,
                  .channels = problem.in_channels,
                  .chunks_per_tap = Divisor(chunks_per_tap),
                  .outputs = {},
                  .kernel = {},
                  .input = problem.extents(&Axis::input),
                  .stride = problem.extents(&Axis::stride),
                  .dilation = problem.extents(&Axis::dilation),
                  .pad = problem.extents(&Axis::pad),
                  .strides = problem.x};
  for (int a = 0; a < kAxes; ++a) {
    patches.outputs[a] = Divisor(problem.axes[a].output);
    patches.kernel[a] = Divisor(problem.axes[a].kernel);
  }
  patches.whole_chunks =
      widest_access(data, problem.dtype, problem.x, problem.batch, problem.in_channels,
                    patches.input) == chunk_size(problem.dtype);
  return patches;
}

// `blocks` counts those for one tile of patches(x).
GemmGrid describe_grid(const Problem& problem, int width, const void* x, const void* y) {
  Problem pointwise = problem;
  pointwise.in_channels = problem.out_channels;
  pointwise.x = problem.y;
  for (Axis& axis : pointwise.axes) axis = {.input = axis.output, .output = axis.output};
  const Index channel_tiles = ceil_div(problem.out_channels, width);
  return {.x = describe_patches(problem, x),
          .y = describe_patches(pointwise, y),
          .channel_tiles = Divisor(channel_tiles),
          .groups = Divisor(problem.groups),
          .blocks = channel_tiles * problem.groups};
}

}  // namespace

bool uses_tensor_cores(DType dtype, const Options& options) {
  if (dtype == DType::float16) return true;
  if (options.architecture < kAmpere) return false;
  return dtype == DType::bfloat16 || (dtype == DType::float32 && options.allow_tf32);
}

GemmVariant choose_gemm_variant(const Problem& problem, const Options& options) {
  // Staging a tile of patches takes about as long as multiplying it by this many channels.
  constexpr Index kStagingInChannels = 48;
  const auto cost = [&](const GemmVariant& variant) {
    return ceil_div(problem.out_channels, variant.width) * (variant.width + kStagingInChannels);
  };
  const bool tensor_cores = uses_tensor_cores(problem.dtype, options);
  GemmVariant best;
  for (const GemmVariant& variant : kGemmVariants) {
    if (variant.dtype != problem.dtype || variant.tensor_cores != tensor_cores) continue;
    if (options.architecture < kAmpere && variant.width > kWidestBeforeAmpere) continue;
    if (best.width == 0 || cost(variant) < cost(best)) best = variant;
  }
  return best;
}

GemmCorrelation plan_gemm_correlation(const Problem& problem, int width, const void* x,
                                      const void* y) {
  GemmCorrelation plan{describe_grid(problem, width, x, y)};
  plan.blocks *= ceil_div(plan.x.rows, kTileHeight);
  plan.steps = ceil_div(plan.x.chunks, kStepChunks);
  plan.weight_bytes =
      problem.groups * problem.out_channels * plan.steps * kStepChunks * kChunkBytes;
  return plan;
}

GemmReduction plan_gemm_reduction(const Problem& problem, int width, const void* x, const void* y) {
  const Index size = chunk_size(problem.dtype);
  const GemmGrid grid = describe_grid(problem, width, x, y);
  // Without columns, one tile still sums the bias gradient.
  const Divisor column_tiles(ceil_div(grid.x.chunks * size, kTileHeight));
  const Index steps = ceil_div(grid.x.rows, kStepChunks * size);
  const Index blocks = grid.blocks * column_tiles.value();
  GemmReduction plan{
      grid, column_tiles, steps,
      plan_partial_sums(problem, round_up(problem.in_channels, size), steps, blocks)};
  plan.blocks = blocks * plan.sums.splits;
  return plan;
}

}  // namespace tileconv::cuda
