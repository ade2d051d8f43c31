// The stencils and the masked GEMM. What they have covered is read from their launches.
#include <cmath>
#include <cstring>
#include <map>
#include <set>
#include <string_view>

#include "check.h"
#include "cuda/masked_gemm_plan.h"
#include "cuda/stencil_plan.h"
#include "runtime.h"
#include "trial.h"

namespace tileconv::test {
namespace {

using namespace cuda;
using std::to_string;

// The paths of a kernel, and whether a launch takes each.
using Paths = std::map<std::string, bool>;

// The plan of the first phase, if the kernel's name holds this word.
template <class Plan>
std::optional<Plan> plan_of(const Launch& launch, std::string_view word) {
  if (std::string_view(launch.kernel).find(word) == std::string_view::npos) return std::nullopt;
  Plan plan;
  std::memcpy(&plan, launch.arguments.data(), sizeof(plan));
  return plan;
}

// Draws many trials, and runs those that would take a path which too few have taken yet. Returns
// the kernels that ran.
std::set<std::string> reach_paths(int draws,
                                  const std::function<Trial(Random&, int draw)>& draw_trial,
                                  const std::function<Paths(const Launch&)>& paths_of) {
  constexpr int kTimes = 2;
  Random random(seed());
  std::map<std::string, int> reached;
  std::set<std::string> kernels;
  for (int draw = 0; draw < draws; ++draw) {
    Trial trial = draw_trial(random, draw);
    bool news = false;
    for_each_launch(trial, [&](const Launch& launch) {
      for (const auto& [path, taken] : paths_of(launch)) news |= reached[path] < kTimes && taken;
    });
    if (!news) continue;
    // The tensors' real addresses may allow less.
    trial.options.intercept = [&](const Launch& launch) {
      for (const auto& [path, taken] : paths_of(launch)) {
        reached[path] += taken ? 1 : 0;
        kernels.insert(launch.kernel);
      }
      return false;
    };
    check_trial(trial, random, random_values(random));
  }
  std::string missed;
  for (const auto& [path, times] : reached) missed += times == 0 ? path + "\n" : "";
  CHECK(missed.empty(), missed);
  return kernels;
}

bool ends_partial(Index count, Index tile) { return count > tile && count % tile != 0; }

// Mostly as torch lays a layer out, and otherwise with any padding on either side, in any view.
Problem distort(Random& random, const Layer& layer, Pass pass) {
  Problem problem = layer.problem();
  if (!random.one_in(3)) return problem;
  for (Axis& axis : problem.axes) {
    if (axis.input == 1 && axis.kernel == 1) continue;
    axis.pad = random.between(-2, axis.kernel + 3);
    axis.output = std::max<Index>(1, axis.output + random.between(-3, 6));
  }
  lay_out_randomly(random, problem, pass);
  return problem;
}

Trial draw_stencil(Random& random, int draw) {
  const StencilVariant& variant = kStencilVariants.at(draw % kStencilVariants.size());
  const bool reverses = variant.pass == Pass::forward && variant.stride == 1 && random.one_in(2);
  const Pass pass = reverses ? Pass::input_gradient : variant.pass;
  // Small problems go first, so that a path costs no more than it must.
  const double most_work = 2e5 + 300.0 * draw;
  while (true) {
    const Index rows = random.pick({1, 2, 3, 7, 9, 14, 19, 50, 75});
    const Index columns =
        random.pick({1, 1, 1, 2, 4, 8, 16}) * random.pick({1, 2, 3, 7, 9, 19, 75});
    const Layer layer{variant.dtype,
                      variant.channels_last,
                      random.pick({1, 2, 3, 5, 19}),
                      random.pick({1, 2, 3, 4, 6, 8, 16, 24, 40, 67, 136}),
                      1,
                      1,
                      {1, variant.height == 1 && !random.one_in(4) ? 1 : rows, columns},
                      {1, variant.height, variant.width},
                      variant.stride,
                      1,
                      variant.usual_pad()};
    const Problem problem = distort(random, layer, pass);
    if (std::ranges::min(problem.extents(&Axis::output)) > 0 && work_of(problem) <= most_work) {
      return {problem, pass, {architectures().front()}};
    }
  }
}

Paths stencil_paths(const Launch& launch) {
  const std::optional<StencilPlan> plan = plan_of<StencilPlan>(launch, "Stencil");
  if (!plan) return {};
  const StencilVariant& variant = plan->variant;
  const std::string kernel = launch.kernel + std::string(": ");
  const std::string kind = "pass " + to_string(static_cast<int>(variant.pass)) + ", stride " +
                           to_string(variant.stride) +
                           (variant.channels_last ? ", channels last" : ", planar") + ", " +
                           to_string(element_bytes(variant.dtype)) + " bytes: ";
  const Index strips =
      ceil_div(plan->other.columns - plan->other.first_column, variant.other_strip());
  Paths paths = {
      {kernel + "several steps and strips",
       plan->band_turns > kTurnsPerStep && plan->strips.value() > 1 && plan->channels > 1},
      {kernel + "a last, partial strip",
       ends_partial(plan->other.columns - plan->other.first_column, variant.other_strip())},
      {kind + "a last, partial tile of channels",
       ends_partial(plan->channels, plan->tile_channels)},
      {kind + "a last, partial tile of strips", ends_partial(strips, plan->strips.value())},
      {kind + "a last, partial band", ends_partial(plan->turns, plan->band_turns)},
      {kind + "a last, partial walk", ends_partial(plan->images, plan->block_images)},
      {kind + "an odd number of channels", plan->channels % 2 == 1},
      {kind + "a cropped source",
       plan->source.first_column + variant.lead() > 0 && plan->source.first_row > 0}};
  if (variant.transposes()) {
    paths[kind + "an early start"] = plan->other.first_column < 0 && plan->other.first_row < 0;
  }
  for (const auto& [tile, name] : {std::pair{plan->source, kind + "the source"},
                                   std::pair{plan->other, kind + "the other tensor"}}) {
    for (int access = 1; access <= chunk_size(variant.dtype); access *= 2) {
      paths[name + " in pieces of " + to_string(access)] = tile.access == access;
    }
    paths[name + " hops along columns"] =
        tile.hop_columns > 0 && tile.hop_columns < std::min(tile.width, tile.columns);
    if (variant.channels_last) continue;
    paths[name + " hops along channels"] =
        tile.hop_channels > 0 && tile.hop_channels < plan->tile_channels;
    paths[name + " is channels last"] = tile.along_channels && plan->channels > 1;
  }
  return paths;
}

TEST(stencils_match_float64_on_every_path) {
  const std::set<std::string> kernels = reach_paths(18000, draw_stencil, stencil_paths);
  CHECK(kernels.size() == kStencilVariants.size(), to_string(kernels.size()));
}

std::vector<GemmVariant> masked_variants() {
  std::vector<GemmVariant> variants;
  for (const GemmVariant& variant : kGemmVariants) {
    const Problem problem{.dtype = variant.dtype, .out_channels = variant.width};
    if (variant.tensor_cores &&
        choose_gemm_variant(problem, {architectures().front(), true}) == variant) {
      variants.push_back(variant);
    }
  }
  return variants;
}

Trial draw_masked(Random& random, int draw) {
  static const std::vector<GemmVariant> variants = masked_variants();
  const GemmVariant& variant = variants.at(draw % variants.size());
  const Pass pass = kPasses.at(random.between(0, 2));
  while (true) {
    const Index kernel = random.pick({1, 2, 3, 3, 3, 7});
    const bool deep = kernel < 4 && random.one_in(4);
    Layer layer{variant.dtype,
                true,
                random.between(1, 3),
                random.pick({1, 1, 2}),
                8 * random.between(1, 3),
                variant.width * random.pick({1, 1, 3}) - random.pick({0, 8}),
                {deep ? 3 : 1, random.between(1, 12), random.between(1, 14)},
                {deep ? kernel : 1, kernel, kernel},
                random.pick({1, 1, 2}),
                random.pick({1, 1, 2, 3})};
    if (pass == Pass::input_gradient) std::swap(layer.in_channels, layer.out_channels);
    const Problem problem = distort(random, layer, pass);
    if (work_of(problem) <= 1e6 + 1e3 * draw) {
      return {problem, pass, {architectures().front(), true, Family::direct}};
    }
  }
}

Paths masked_paths(const Launch& launch) {
  const std::optional<MaskedGemm> plan = plan_of<MaskedGemm>(launch, "Masked");
  if (!plan) return {};
  const std::string kernel = launch.kernel + std::string(": ");
  const std::string kind = plan_of<MaskedGemm>(launch, "MaskedReduce") ? "reduce: " : "correlate: ";
  const MaskedAxis& width = plan->axes[2];
  return {{kernel + "several tiles of rows, and padding",
           ends_partial(plan->rows, kTileHeight) && width.pad > 0 && plan->steps > 3},
          {kernel + "a partial tile of channels", plan->out_channels % 16 != 0},
          {kind + "several tiles of channels", plan->channel_tiles.value() > 1},
          {kind + "several groups", plan->groups.value() > 1},
          {kind + "depth", plan->axes[0].span > 1},
          {kind + "a stride", width.stride > 1},
          {kind + "a dilation", width.span > 7},
          {kind + "a cropped input", width.pad < 0},
          {kind + "all of its taps", plan->taps[kMaxMaskedTaps - 1].needs != kNoTapBit}};
}

TEST(masked_gemms_match_float64_on_every_path) {
  CHECK(architectures().front() < 80 || masked_variants().size() == 9);
  const std::set<std::string> kernels = reach_paths(9000, draw_masked, masked_paths);
  CHECK(kernels.size() == 2 * masked_variants().size(), to_string(kernels.size()));
}

// All four tensors after a pass in float32. One element of the operand `spoilt` is infinite.
std::vector<float> run_with_infinity(const Trial& trial, std::size_t spoilt, std::size_t element) {
  const Problem& problem = trial.problem;
  Random random(0);
  std::vector<DeviceArray<float>> tensors;
  for (const Index size :
       {problem.batch * problem.x.batch, problem.groups * problem.w.group,
        problem.batch * problem.y.batch, problem.groups * problem.out_channels}) {
    std::vector<float> values(size);
    for (float& value : values) value = static_cast<float>(random.between(-2, 2));
    if (tensors.size() == spoilt) values[element % size] = INFINITY;
    tensors.emplace_back(values);
  }
  on_device(trial.options.architecture, 0, [&] {
    run_pass(trial, tensors[0].data(), tensors[1].data(), tensors[2].data(), tensors[3].data());
  });
  std::vector<float> all;
  for (const DeviceArray<float>& tensor : tensors)
    std::ranges::copy(tensor.read(), std::back_inserter(all));
  return all;
}

// The reference of the other tests leaves the padding out, so it can't tell.
TEST(an_infinity_meets_the_padding_as_in_the_general_kernels) {
  for (const Index kernel : {3, 7}) {
    for (const Index stride : {1, 2}) {
      for (const Pass pass : kPasses) {
        const Layer layer{DType::float32, stride == 1,         1,     2, 1, 1,
                          {1, 9, 9},      {1, kernel, kernel}, stride};
        const Trial lean{layer.problem(), pass, {architectures().front()}};
        Trial general = lean;
        general.options.general_only = true;
        CHECK(plan(lean.problem, pass, lean.options).reason.starts_with("a stencil"));
        for (std::size_t spoilt = 0; spoilt < 3; ++spoilt) {
          for (const std::size_t element : {0, 8}) {
            CHECK(std::ranges::equal(run_with_infinity(lean, spoilt, element),
                                     run_with_infinity(general, spoilt, element),
                                     [](float a, float b) { return a == b || (a != a && b != b); }),
                  describe(lean));
          }
        }
      }
    }
  }
}

TEST(lean_kernels_give_the_same_bits_in_any_order_of_threads) {
  Random random(seed());
  for (int draw = 0; draw < 60; ++draw) {
    const Trial trial =
        draw % 6 == 0 ? draw_masked(random, draw / 6) : draw_stencil(random, 7 * draw);
    check_trial(trial, random, Values::signed_reals, kSchedules);
  }
}

}  // namespace
}  // namespace tileconv::test
