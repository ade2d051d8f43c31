#include "cuda/masked_gemm_plan.h"

#include <algorithm>
#include <cstdlib>

namespace tileconv::cuda {
namespace {

// Sums of a few such numbers still fit an int.
constexpr Index kMaxCount = Index{1} << 28;

// Whether the product of two numbers, the second positive, stays within kMaxCount.
bool is_small(Index step, Index count = 1) { return std::abs(step) <= kMaxCount / count; }

int to_int(Index value) { return static_cast<int>(value); }

std::optional<MaskedAxis> mask_axis(const GemmGrid& grid, int a, Index bytes, int first_bit) {
  const Patches& x = grid.x;
  const Index outputs = x.outputs[a].value();
  const Index kernel = x.kernel[a].value();
  // A step that is never taken may be of any size.
  const Index stride = outputs == 1 ? 1 : x.stride[a];
  const Index dilation = kernel == 1 ? 1 : x.dilation[a];
  const Index x_stride = x.input[a] == 1 ? 0 : x.strides.space[a];
  const Index y_stride = outputs == 1 ? 0 : grid.y.strides.space[a];
  if (!is_small(x.input[a]) || !is_small(x.pad[a]) || !is_small(stride, outputs) ||
      !is_small(dilation, kernel) || !is_small(x_stride, kernel * dilation * bytes) ||
      !is_small(y_stride)) {
    return std::nullopt;
  }
  const Index span = (kernel - 1) * dilation + 1;
  if (first_bit + span > std::countr_zero(kNoTapBit)) return std::nullopt;
  return MaskedAxis{IntDivisor(to_int(outputs)),
                    to_int(x.input[a]),
                    to_int(span),
                    to_int(stride),
                    to_int(x.pad[a]),
                    to_int(x_stride * bytes),
                    to_int(y_stride * bytes),
                    1U << first_bit};
}

std::optional<MaskedGemm> mask_grid(const GemmGrid& grid, const GemmVariant& variant,
                                    const Options& options, Index steps) {
  const Patches& x = grid.x;
  const Index taps = x.chunks / x.chunks_per_tap.value();
  const Index bytes = element_bytes(variant.dtype);
  if (options.general_only || !variant.tensor_cores || !x.whole_chunks || !grid.y.whole_chunks ||
      taps > kMaxMaskedTaps || !is_small(x.rows) || !is_small(grid.blocks) ||
      !is_small(x.chunks, kChunkBytes) ||
      !is_small(std::max(x.channels, grid.y.channels), grid.groups.value())) {
    return std::nullopt;
  }
  const bool is_one_image =
      x.rows <= x.outputs[0].value() * x.outputs[1].value() * x.outputs[2].value();
  MaskedGemm plan{.x = x.data,
                  .y = grid.y.data,
                  .x_image_bytes = is_one_image ? 0 : x.strides.batch * bytes,
                  .y_image_bytes = is_one_image ? 0 : grid.y.strides.batch * bytes,
                  .chunks_per_tap = IntDivisor(to_int(x.chunks_per_tap.value())),
                  .rows = to_int(x.rows),
                  .in_channels = to_int(x.channels),
                  .out_channels = to_int(grid.y.channels),
                  .steps = to_int(steps),
                  .channel_tiles = IntDivisor(to_int(grid.channel_tiles.value())),
                  .groups = IntDivisor(to_int(grid.groups.value())),
                  .blocks = grid.blocks};
  int bits = 0;
  for (int a = 0; a < kAxes; ++a) {
    const std::optional<MaskedAxis> axis = mask_axis(grid, a, bytes, bits);
    if (!axis) return std::nullopt;
    plan.axes[a] = *axis;
    bits += axis->span;
  }
  const MaskedAxis& depth = plan.axes[0];
  plan.has_depth =
      depth.outputs.value() > 1 || depth.span > 1 || depth.pad != 0 || depth.input == 0;
  for (int index = 0; index < taps; ++index) {
    MaskedTap& tap = plan.taps[index] = {0, 0};
    Index rest = index;
    for (int a = kAxes - 1; a >= 0; --a) {
      const int position = to_int(x.kernel[a].take_digit(rest) * x.dilation[a]);
      tap.offset += position * plan.axes[a].x_bytes;
      tap.needs |= plan.axes[a].first_bit << position;
    }
  }
  return plan;
}

}  // namespace

std::optional<MaskedCorrelation> mask_gemm(const GemmCorrelation& plan, const GemmVariant& variant,
                                           const Options& options) {
  const std::optional<MaskedGemm> grid = mask_grid(plan, variant, options, plan.steps);
  if (!grid) return std::nullopt;
  return MaskedCorrelation{*grid, plan.weights, plan.bias};
}

std::optional<MaskedReduction> mask_gemm(const GemmReduction& plan, const GemmVariant& variant,
                                         const Options& options) {
  const std::optional<MaskedGemm> grid = mask_grid(plan, variant, options, plan.steps);
  if (!grid) return std::nullopt;
  return MaskedReduction{*grid, IntDivisor(to_int(plan.column_tiles.value())), plan.sums};
}

}  // namespace tileconv::cuda
