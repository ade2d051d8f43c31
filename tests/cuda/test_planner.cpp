// The planner's rules. No kernel runs.
#include "check.h"
#include "cuda/depthwise_plan.h"
#include "cuda/gemm_plan.h"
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
