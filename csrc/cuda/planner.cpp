#include "cuda/planner.h"

#include <string>

#include "core/lowering.h"
#include "cuda/depthwise_plan.h"
#include "cuda/masked_gemm_plan.h"

namespace tileconv::cuda {
namespace {

Plan describe_depthwise(const DepthwiseTiles& tiles, int rank, Index scratch_bytes) {
  std::string steps;
  for (int a = kAxes - rank; a < kAxes; ++a) {
    const int residues = a == kAxes - 1 ? tiles.residues.value() : 1;
    if (!steps.empty()) steps += 'x';
    steps += std::to_string(tiles.axes[a].steps.value() * residues);
  }
  return {.family = Family::depthwise,
          .tiles = steps + " positions of " + std::to_string(tiles.groups_per_tile) +
                   " groups, in " + std::to_string(tiles.shared_bytes) + " bytes of shared memory",
          .reason = "few channels a group: a register window slides over a halo tile",
          .tasks = tiles.blocks,
          .shared_bytes = scratch_bytes};
}

std::optional<Plan> plan_depthwise(const Problem& problem, bool reduces, const Options& options) {
  if (reduces) {
    const auto tiles = plan_depthwise_reduction(problem, nullptr, nullptr);
    if (!tiles) return std::nullopt;
    return describe_depthwise(*tiles, problem.rank, tiles->sums.bytes(options.most_sum_bytes));
  }
  const auto tiles = plan_depthwise_correlation(problem, nullptr, nullptr);
  if (!tiles) return std::nullopt;
  return describe_depthwise(*tiles, problem.rank, 0);
}

Plan describe_stencil(const StencilPlan& stencil, const Options& options) {
  const bool reduces = stencil.variant.pass == Pass::weight_gradient;
  return {.family = Family::depthwise,
          .tiles = std::to_string(stencil.strips.value() * stencil.variant.other_strip()) +
                   " columns of " + std::to_string(stencil.tile_channels) + " groups, in " +
                   std::to_string(stencil.shared_bytes) + " bytes of shared memory",
          .reason = "a stencil of this size and stride: a register window moves down a halo tile",
          .tasks = stencil.blocks,
          .shared_bytes = reduces ? stencil.sums.bytes(options.most_sum_bytes) : 0};
}

Plan plan_gemm(const Problem& problem, bool reduces, const Options& options) {
  const GemmVariant variant = choose_gemm_variant(problem, options);
  const bool tf32 = variant.tensor_cores && variant.dtype == DType::float32;
  Plan plan{.family = Family::direct,
            .tiles = std::to_string(kTileHeight) + (reduces ? " weights of " : " positions of ") +
                     std::to_string(variant.width) + " channels",
            .reason = std::string("implicit GEMM on ") + (tf32 ? "TF32 " : "") +
                      (variant.tensor_cores ? "tensor cores" : "FMA units")};
  bool masked = false;
  if (reduces) {
    const GemmReduction grid = plan_gemm_reduction(problem, variant.width, nullptr, nullptr);
    plan.tasks = grid.blocks;
    plan.shared_bytes = grid.sums.bytes(options.most_sum_bytes);
    masked = mask_gemm(grid, variant, options).has_value();
  } else {
    const GemmCorrelation grid = plan_gemm_correlation(problem, variant.width, nullptr, nullptr);
    plan.tasks = grid.blocks;
    plan.shared_bytes = grid.weight_bytes;
    masked = mask_gemm(grid, variant, options).has_value();
  }
  if (masked) plan.reason += ", with tap masks";
  return plan;
}

}  // namespace

bool prefers_depthwise(const Problem& problem, const Options& options) {
  if (options.family) return options.family == Family::depthwise;
  // Past 4x4 channels a group, even a half-empty tensor-core tile outruns FMAs.
  constexpr Index kMostPairsByFma = 16;
  return !uses_tensor_cores(problem.dtype, options) ||
         problem.in_channels * problem.out_channels <= kMostPairsByFma;
}

std::optional<StencilPlan> choose_stencil(const Problem& problem, Pass pass, const void* x,
                                          const void* y, const Options& options) {
  if (options.general_only || !prefers_depthwise(problem, options)) return std::nullopt;
  return plan_stencil(problem, pass, x, y);
}

Plan plan(const Problem& problem, Pass pass, const Options& options) {
  if (const auto stencil = choose_stencil(problem, pass, nullptr, nullptr, options)) {
    return describe_stencil(*stencil, options);
  }
  // An input gradient's phases are alike, so the first speaks for them all.
  const bool lowers = pass == Pass::input_gradient && phase_count(problem) > 0;
  const Problem lowered = lowers ? input_gradient_phase(problem, 0).problem : problem;
  const bool reduces = pass == Pass::weight_gradient;
  const std::optional<Plan> depthwise = prefers_depthwise(lowered, options)
                                            ? plan_depthwise(lowered, reduces, options)
                                            : std::nullopt;
  Plan result = depthwise ? *depthwise : plan_gemm(lowered, reduces, options);
  if (pass == Pass::input_gradient) result.tasks *= phase_count(problem);
  return result;
}

}  // namespace tileconv::cuda
