// Seeded problems against float64. Most draws are only planned: those run that reach a path of a
// general kernel which too few have reached yet, and the test fails if any path stays unreached.
#include <map>

#include "check.h"
#include "core/lowering.h"
#include "cuda/depthwise_plan.h"
#include "cuda/gemm_plan.h"
#include "runtime.h"
#include "trial.h"

namespace tileconv::test {
namespace {

using namespace cuda;
using std::to_string;

// The paths of the kernel that a trial runs, and whether the trial takes each.
using Paths = std::map<std::string, bool>;

bool ends_partial(Index count, Index tile) { return count > tile && count % tile != 0; }

std::string gemm_name(const GemmVariant& variant, bool reduces) {
  return std::string(reduces ? "gemm reduce" : "gemm correlate") + ", dtype " +
         to_string(static_cast<int>(variant.dtype)) + (variant.tensor_cores ? ", mma " : ", fma ") +
         to_string(variant.width) + ": ";
}

Paths gemm_paths(const Problem& problem, bool reduces, const Options& options) {
  const GemmVariant variant = choose_gemm_variant(problem, options);
  const GemmReduction plan = plan_gemm_reduction(problem, variant.width, nullptr, nullptr);
  const std::string name = gemm_name(variant, reduces);
  const Index size = chunk_size(problem.dtype);
  Paths paths = {{name + "whole chunks", plan.x.whole_chunks && plan.y.whole_chunks},
                 {name + "partial chunks", problem.in_channels % size != 0},
                 {name + "a partial tile of channels", problem.out_channels % variant.width != 0},
                 {"gemm: whole chunks on one side", plan.x.whole_chunks != plan.y.whole_chunks},
                 {"gemm: several groups", problem.groups > 1 && plan.x.whole_chunks}};
  // The planner prefers one wider tile to two of the narrowest.
  if (variant.width > 16)
    paths[name + "several tiles of channels"] = plan.channel_tiles.value() > 1;
  if (reduces) {
    const Index rows_per_split = plan.sums.pieces_per_split * kStepChunks * size;
    paths[name + "a last, partial tile"] = ends_partial(plan.x.chunks * size, kTileHeight);
    paths[name + "renewed sites"] = std::min(plan.x.rows, rows_per_split) > kGemmThreads;
    paths[name + "a last, partial split"] = ends_partial(plan.x.rows, rows_per_split);
  } else {
    paths[name + "a last, partial tile"] = ends_partial(plan.x.rows, kTileHeight);
    paths[name + "renewed sites"] = plan.x.chunks > kGemmThreads;
  }
  return paths;
}

std::string depthwise_name(DType dtype, bool reduces) {
  return std::string(reduces ? "depthwise reduce" : "depthwise correlate") + ", dtype " +
         to_string(static_cast<int>(dtype)) + ": ";
}

Paths depthwise_paths(const Problem& problem, bool reduces) {
  const auto reduction = plan_depthwise_reduction(problem, nullptr, nullptr);
  const DepthwiseTiles tiles =
      reduces ? DepthwiseTiles(*reduction) : *plan_depthwise_correlation(problem, nullptr, nullptr);
  Paths paths;
  for (int access = 1; access <= chunk_size(problem.dtype); access *= 2) {
    paths[depthwise_name(problem.dtype, reduces) + "accesses of " + to_string(access)] =
        tiles.x.access == access && tiles.y.access == access;
  }
  const std::string name = std::string(reduces ? "depthwise reduce" : "depthwise correlate") +
                           (tiles.y.along_channels ? ", channels last: " : ", planar: ");
  for (const int lanes : {8, 16, 32}) {
    paths[name + to_string(lanes) + " lanes"] = tiles.lanes.value() == lanes;
  }
  for (int a = 0; a < kAxes; ++a) {
    const AxisTiles& along = tiles.axes[a];
    const std::string axis = name + "axis " + to_string(a) + " has ";
    paths[axis + "a last, partial tile"] = ends_partial(along.axis.output, along.steps.value());
    paths[axis + "tiles of taps"] = along.tap_tiles.value() > 1;
    paths[axis + "uneven phases"] = along.longer_phases > 0;
    paths[axis + "uneven residues"] = ends_partial(along.axis.output, along.interleave);
  }
  paths[name + "residues and phases"] =
      tiles.residues.value() > 1 && tiles.axes[2].phases.value() > 1;
  paths[name + "several runs"] = ends_partial(tiles.axes[2].taps.value(), kRunLength);
  paths[name + "a last, partial tile of groups"] =
      ends_partial(tiles.groups, tiles.groups_per_tile);
  paths[name + "narrow groups"] = problem.in_channels > 1 && problem.out_channels > 1;
  if (reduces) {
    paths[name + "tiles of jobs"] = reduction->job_tiles.value() > 1;
    paths[name + "shared jobs"] = reduction->shares > 1;
    paths[name + "uneven splits"] =
        reduction->sums.splits > 1 && ends_partial(reduction->tiles, reduction->sums.splits);
  }
  return paths;
}

Paths paths_of(const Trial& trial) {
  const bool reduces = trial.pass == Pass::weight_gradient;
  const bool lowers = trial.pass == Pass::input_gradient;
  const Problem problem = lowers ? input_gradient_phase(trial.problem, 0).problem : trial.problem;
  if (problem.batch == 0 || problem.in_channels == 0 || problem.out_channels == 0) {
    const std::string name = "pass " + to_string(static_cast<int>(trial.pass)) + " without ";
    return {{name + "a batch", problem.batch == 0},
            {name + "input channels", problem.in_channels == 0},
            {name + "output channels", problem.out_channels == 0}};
  }
  const Family family = plan(trial.problem, trial.pass, trial.options).family;
  Paths paths = family == Family::depthwise ? depthwise_paths(problem, reduces)
                                            : gemm_paths(problem, reduces, trial.options);
  const std::string phases = std::string(name(family)) + " input gradient: ";
  paths[phases + "several launches"] = lowers && phase_count(trial.problem) > 4;
  paths[phases + "a phase without taps"] = lowers && problem.taps() == 0;
  return paths;
}

// Roughly the emulator's time, which goes by whole tiles, in multiplications of a plain loop.
double emulation_work(const Trial& trial) {
  const Plan tiles = plan(trial.problem, trial.pass, trial.options);
  const Problem& p = trial.problem;
  const Index phases = trial.pass == Pass::input_gradient ? phase_count(p) : 1;
  const Index padded = std::max<Index>(kTileHeight, p.batch * volume(p.extents(&Axis::output))) *
                       p.groups * p.taps() * round_up(p.in_channels, 8) *
                       round_up(p.out_channels, 16);
  constexpr double kPerBlock = 2e5;
  return kPerBlock * static_cast<double>(tiles.tasks + phases) +
         (tiles.family == Family::direct ? static_cast<double>(padded) : 0);
}

Trial random_trial(Random& random, double most_work) {
  const std::vector<int> choices = architectures();
  while (true) {
    Trial trial{.pass = random.pick({Pass::forward, Pass::input_gradient, Pass::weight_gradient})};
    trial.problem = random_problem(random, trial.pass, most_work);
    trial.options = {.architecture = random.one_in(4) ? choices.back() : choices.front(),
                     .allow_tf32 = random.one_in(2)};
    if (random.one_in(3)) trial.options.family = random.pick({Family::direct, Family::depthwise});
    if (emulation_work(trial) <= 2 * most_work) return trial;
  }
}

// Small problems go first, so that a path costs no more than it must.
void reach_paths(const std::string& family, const std::vector<std::string>& kernels) {
  constexpr int kDrawsOfEachSize = 20000;
  constexpr int kTimes = 2;
  Random random(seed());
  std::map<std::string, int> reached;
  for (const double most_work : {1e6, 3e6, 1e7, 3e7}) {
    for (int draw = 0; draw < kDrawsOfEachSize; ++draw) {
      Trial trial = random_trial(random, most_work);
      trial.options.general_only = true;
      Paths paths = paths_of(trial);
      std::erase_if(paths, [&](const auto& path) { return !path.first.starts_with(family); });
      bool news = false;
      for (const auto& [path, taken] : paths) news |= reached[path] < kTimes && taken;
      if (!news) continue;
      for (const auto& [path, taken] : paths) reached[path] += taken ? 1 : 0;
      check_trial(trial, random, random_values(random));
    }
  }
  std::string missed;
  for (const auto& [path, times] : reached) missed += times == 0 ? path + "\n" : "";
  for (const std::string& kernel : kernels) {
    const auto path = reached.lower_bound(kernel);
    if (path == reached.end() || !path->first.starts_with(kernel)) missed += kernel + "\n";
  }
  CHECK(missed.empty(), missed);
}

TEST(gemm_kernels_match_float64_on_every_path) {
  std::vector<std::string> kernels;
  for (const GemmVariant& variant : kGemmVariants) {
    // A GPU runs the variants of its own architecture alone.
    const bool runs = std::ranges::any_of(architectures(), [&](int architecture) {
      const Problem problem{.dtype = variant.dtype, .out_channels = variant.width};
      return choose_gemm_variant(problem, {architecture, variant.tensor_cores}) == variant;
    });
    if (runs) kernels.insert(kernels.end(), {gemm_name(variant, false), gemm_name(variant, true)});
  }
  CHECK(architectures().size() == 1 || kernels.size() == 2 * kGemmVariants.size());
  reach_paths("gemm", kernels);
}

TEST(depthwise_kernels_match_float64_on_every_path) {
  std::vector<std::string> kernels;
  for (const DType dtype : {DType::float32, DType::float64, DType::bfloat16, DType::float16}) {
    kernels.insert(kernels.end(), {depthwise_name(dtype, false), depthwise_name(dtype, true)});
  }
  reach_paths("depthwise", kernels);
}

// Room for two splits, for three, and for all but one. Integers show any that is lost or doubled.
TEST(weight_gradients_match_float64_when_made_in_rounds) {
  Random random(seed());
  // Last, the masked GEMM and a stencil.
  for (const auto& [family, in_channels, out_channels] : {std::tuple{Family::direct, 2, 3},
                                                          {Family::depthwise, 2, 3},
                                                          {Family::direct, 8, 8},
                                                          {Family::depthwise, 1, 1}}) {
    for (const DType dtype : {DType::float32, DType::float64, DType::float16}) {
      const Layer layer{dtype,       in_channels == 8 || random.one_in(2),
                        6,           2,
                        in_channels, out_channels,
                        {1, 16, 17}, {1, 1, 3}};
      Trial trial{layer.problem(), Pass::weight_gradient, {architectures().front(), false, family}};
      const auto scratch = [&] {
        return plan(trial.problem, trial.pass, trial.options).shared_bytes;
      };
      const Index all_splits = scratch();
      trial.options.most_sum_bytes = 0;
      const Index one_split = scratch() / 2;
      CHECK(all_splits >= 5 * one_split);
      for (const Index bytes : {Index{0}, 3 * one_split, all_splits - one_split}) {
        trial.options.most_sum_bytes = bytes;
        check_trial(trial, random, Values::integers);
      }
    }
  }
}

// A thread of the merge then takes two output channels, which may lie in different groups.
TEST(large_weight_gradients_match_float64) {
  Random random(seed());
  const Layer layer{DType::float32, false, 1, 3, 64, 171, {1, 2, 2}, {1, 3, 3}};
  Trial trial{layer.problem(), Pass::weight_gradient, {architectures().front()}};
  Index merged = 0;
  for_each_launch(trial, [&](const Launch& launch) { merged = launch.blocks * launch.threads; });
  CHECK(merged < 3 * 171 * 64 * 9);
  check_trial(trial, random, Values::integers);
}

TEST(strided_input_gradients_write_every_phase) { reach_paths("direct input gradient", {}); }

TEST(empty_problems_give_zeros_or_the_bias) { reach_paths("pass", {"pass 0", "pass 1", "pass 2"}); }

TEST(unchosen_problems_give_the_same_bits_in_any_order_of_threads) {
  Random random(seed());
  for (int i = 0; i < 100; ++i) {
    const Trial trial = random_trial(random, 2e6);
    check_trial(trial, random, random_values(random), kSchedules);
  }
}

}  // namespace
}  // namespace tileconv::test
