// The planner's rules. No kernel runs.
#include <set>

#include "check.h"
#include "cuda/check_layers.h"
#include "cuda/depthwise_plan.h"
#include "cuda/gemm_plan.h"
#include "cuda/stencil_plan.h"
#include "trial.h"

namespace tileconv::test {
namespace {

Problem layer(DType dtype, Index groups, Index channels, Index batch = 8) {
  return Layer{dtype, false, batch, groups, channels, channels, {1, 56, 56}, {1, 3, 3}}.problem();
}

bool says(const Problem& problem, const cuda::Options& options, const char* words) {
  return std::ranges::all_of(kPasses, [&](Pass pass) {
    return cuda::plan(problem, pass, options).reason.find(words) != std::string::npos;
  });
}

TEST(tensor_cores_follow_the_type_the_architecture_and_the_tf32_setting) {
  const auto dense = [](DType dtype) { return layer(dtype, 1, 64); };
  CHECK(says(dense(DType::float32), {90, true}, "TF32 tensor cores"));
  CHECK(says(dense(DType::float32), {90, false}, "FMA"));
  CHECK(says(dense(DType::float32), {75, true}, "FMA"));
  CHECK(says(dense(DType::float64), {90, true}, "FMA"));
  CHECK(says(dense(DType::bfloat16), {80, false}, "on tensor cores"));
  CHECK(says(dense(DType::bfloat16), {75, true}, "FMA"));
  CHECK(says(dense(DType::float16), {75, false}, "on tensor cores"));
}

TEST(depthwise_and_narrow_groups_slide_a_window) {
  CHECK(says(layer(DType::bfloat16, 96, 1), {90, true}, "window"));
  CHECK(says(layer(DType::bfloat16, 32, 4), {90, true}, "window"));
  CHECK(says(layer(DType::float32, 32, 8), {90, false}, "window"));
  CHECK(says(layer(DType::float32, 32, 9), {90, false}, "GEMM"));
}

TEST(the_usual_layers_get_the_lean_kernels) {
  CHECK(says(layer(DType::bfloat16, 96, 1), {90}, "stencil"));
  CHECK(says(layer(DType::float64, 96, 1), {90}, "slides"));
  Layer dense{DType::bfloat16, true, 8, 1, 64, 64, {1, 56, 56}, {1, 3, 3}};
  CHECK(says(dense.problem(), {90}, "masks"));
  dense.channels_last = false;
  CHECK(!says(dense.problem(), {90}, "masks"));
}

// A view's offset would otherwise change the last bits of a weight gradient.
TEST(a_stencil_cuts_its_sums_alike_at_any_address) {
  alignas(16) const float memory[2] = {};
  for (const bool channels_last : {false, true}) {
    for (Index size = 4; size <= 256; size += 12) {
      const Problem problem =
          Layer{DType::float32, channels_last, 8, size, 1, 1, {1, size, size}, {1, 3, 3}}.problem();
      const auto cuts = [&](const float* data) {
        const auto plan = cuda::plan_stencil(problem, Pass::weight_gradient, data, data).value();
        return std::tuple(plan.strips.value(), plan.band_turns, plan.block_images);
      };
      CHECK(cuts(memory) == cuts(memory + 1));
    }
  }
}

void note_kernels(const Problem& problem, const cuda::Options& options,
                  std::set<std::string>& kernels) {
  for (const Pass pass : kPasses) {
    for_each_launch({problem, pass, options},
                    [&](const cuda::Launch& launch) { kernels.insert(launch.kernel); });
  }
}

TEST(the_first_check_launches_every_kernel_of_contiguous_depthwise_layers) {
  using cuda::CheckLayer;
  Random random(seed());
  for (const DType dtype : {DType::float32, DType::float64, DType::bfloat16, DType::float16}) {
    for (const cuda::Options& options : {cuda::Options{75}, {90, false}, {90, true}}) {
      std::set<std::string> checked, used;
      for (const CheckLayer& one : cuda::check_layers()) {
        const Layer layer{dtype,
                          one.channels_last,
                          CheckLayer::kBatch,
                          CheckLayer::kGroups,
                          1,
                          one.out_channels,
                          {1, one.height, one.width},
                          {1, one.kernel_height, one.kernel_width},
                          one.stride,
                          one.dilation,
                          one.pad};
        note_kernels(layer.problem(), options, checked);
      }
      for (int draw = 0; draw < 600; ++draw) {
        const Index kernel = random.between(1, 7);
        const bool is_1d = random.one_in(2);
        const Layer layer{dtype,
                          false,
                          4,
                          16,
                          1,
                          random.one_in(4) ? random.between(2, 130) : 1,
                          {1, is_1d ? 1 : 28, 28},
                          {1, is_1d ? 1 : kernel, kernel},
                          random.between(1, 2)};
        note_kernels(layer.problem(), options, used);
      }
      for (const std::string& kernel : used) CHECK(checked.contains(kernel), kernel);
    }
  }
}

TEST(scratch_stays_bounded_as_the_batch_grows) {
  for (const Index channels : {1, 512}) {
    for (const Pass pass : kPasses) {
      const Problem problem = layer(DType::float32, 512 / channels, channels, 1 << 20);
      CHECK(cuda::plan(problem, pass, {90}).shared_bytes <= 128 << 20);
    }
  }
}

// Rounding error grows with the length of a running sum.
TEST(running_sums_stay_short_however_large_the_weights_and_the_batch) {
  constexpr Index kMostPositions = 2 * 8192;
  for (const Index batch : {8, 512, 1 << 15}) {
    for (const Index channels : {64, 512, 4096}) {
      const Index positions = batch * 56 * 56;
      const Problem dense = layer(DType::float32, 1, channels, batch);
      const auto gemm = cuda::plan_gemm_reduction(dense, 64, nullptr, nullptr);
      CHECK(positions / gemm.sums.splits <= kMostPositions);
      const Problem narrow = layer(DType::float32, channels / 8, 8, batch);
      const auto window = cuda::plan_depthwise_reduction(narrow, nullptr, nullptr);
      CHECK(window && positions / window->sums.splits <= kMostPositions);
    }
  }
}

}  // namespace
}  // namespace tileconv::test
