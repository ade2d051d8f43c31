// Compares the CPU passes with a plain loop in float64, on seeded cases.
//
//   cpu_differential CASES [FIRST_SEED]
//
// Each case draws a pass, an instruction set, a family and its vector axis. It also checks that
// nothing outside the result is touched, and that other numbers of threads, and weights that were
// packed beforehand, give the same bits. A long run must reach every method and variant. Some cases
// go on to a bfloat16 unit: a stand-in, or one that the host has.
#include <csignal>
#include <cstdio>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "cpu/convolution.h"
#include "cpu/kernels/isa.h"
#include "cpu/plan/pass_plan.h"
#include "cpu/runtime/amx.h"
#include "cpu/runtime/trace.h"
#include "pass_case.h"

namespace tileconv::test {
namespace {

// Fewer cases might miss a method or a variant by chance.
constexpr Index kCasesToReachAll = 5000;
constexpr Index kCasesForOneOnUnit = 4;
constexpr Index kCasesForOneSparse = 10;
constexpr Index kCasesForOneWide = 701;
constexpr Index kCasesForOneStreamed = 1201;
// What the drivers and kernels note, beside the name of their method.
constexpr const char* kVariants[] = {
    "carried sums",
    "input in place",
    "output in place",
    "padding regions",
    "run again",
    "several chunks",
    "shared weights",
    "sliding window",
    "subproblems in turn",
    "subproblems side by side",
    "tap by tap",
    "weight stationary",
    "weights in place",
    "strips in place",
    "strips staged",
    "x filled",
    "weights filled",
    "bias in place",
    "padding regions of phases",
    "gradient in place",
    "stencil in place",
    "stencil staged",
    "stencil walks",
    "sweep in place",
    "sweep staged",
    "sums across inputs",
    "sums across outputs",
    "flat outputs",
    "outputs beyond the input",
    "shared input",
    "squares in place",
    "thin parts",
    "thin parts in rows",
#if defined(__x86_64__)
    "zeros along rows",
    "zeros along steps",
#endif
};
// Likewise on a bfloat16 unit.
constexpr const char* kVariantsOfUnits[] = {
    "pairs in place",
    "pairs of an unfolded tap",
    "pairs of joined taps",
    "pairs of several unfolded taps",
    "pairs with a staged output",
    "pairs with shared weights",
    "pairs of several boxes",
};

using Notes = std::map<std::string, Index>;

bool is_on_unit(const cpu::Method& method) {
  return std::string_view(method.name).ends_with("in pairs");
}

int random_threads(Random& random) { return random.one_in(12) ? 64 : random.pick({2, 3, 3, 16}); }

bool skips_zeros(const Problem& p, Pass pass, const cpu::Options& options) {
  return std::ranges::any_of(cpu::plan(p, pass, options).cost, [](const CostTerm& term) {
    return std::string_view(term.work).starts_with("sparse");
  });
}

// The plan must be right for any data, whatever it was told.
double random_zeros(Random& random, const cpu::Options& options) {
  return options.densities ? random.pick({0.001, 0.3, 0.5, 0.5, 0.9, 0.999}) : 0;
}

void check_case(Random& random, const Problem& p, Pass pass, const cpu::Options& options,
                bool winograd) {
  const bool is_flat = (winograd && random.one_in(2)) ||
                       (options.densities && random.one_in(3) && skips_zeros(p, pass, options));
  const Values values = is_flat ? Values::flat : random_values(random);
  PassCase c(random, p, pass, values, random_zeros(random, options));
  void* bias = c.has_bias ? c.bias.data() : nullptr;
  Operands operands{{.x = c.x.data(), .y = c.y.data()}, {.w = c.w.data(), .bias = bias}};
  if (pass == Pass::forward) {
    operands = {{.x = c.x.data(), .w = c.w.data(), .bias = bias}, {.y = c.y.data()}};
  } else if (pass == Pass::input_gradient) {
    operands = {{.w = c.w.data(), .y = c.y.data(), .bias = bias}, {.x = c.x.data()}};
  }
  const cpu::PassPlan plan(p, pass, options);
  const auto run = [&](int threads, const cpu::PackedWeights* packed) {
    c.result().clear();
    if (c.reduces()) c.bias.clear();
    plan.run(operands, threads, packed);
    if (c.reduces() && !c.has_bias) {
      cpu::run(p, Pass::bias_gradient, {{.y = c.y.data()}, {.bias = c.bias.data()}}, options,
               threads);
    }
    return std::pair(c.result().snapshot(), c.bias.snapshot());
  };
  const bool packs = !c.reduces() && random.one_in(3);
  const cpu::PackedWeights packed = packs ? plan.pack(c.w.data(), 2) : cpu::PackedWeights();
  // Which NaN comes out depends on the order of operands, and that on the register tile.
  if (run(1, nullptr) != run(random_threads(random), packs ? &packed : nullptr) &&
      c.values != Values::non_finite) {
    throw std::runtime_error("the bits depend on the threads or the packing");
  }
  if (c.values == Values::flat && c.reduces()) c.w.check_unreached_taps();
  // Weights that repeat can give unequal windows the same terms.
  const bool weights_repeat =
      c.w.span() < std::ssize(c.w.offsets()) ||
      std::ranges::any_of(
          p.axes,
          [&](const Axis& axis) { return axis.kernel > 1 && p.w.tap[&axis - p.axes.data()] == 0; });
  if (c.values == Values::flat && !c.reduces() && c.result().span() > 0 && !weights_repeat) {
    const bool forward = pass == Pass::forward;
    c.result().check_flat(forward ? p.out_channels : p.in_channels,
                          forward ? Extents{1, 1, 1} : p.extents(&Axis::stride),
                          c.has_bias ? &c.bias : nullptr);
  }
  c.check(winograd);
}

// The gradients are laid out unlike their tensors, if they may `differ`.
void check_both_gradients(Random& random, const Problem& p, cpu::Options options,
                          bool differ = true) {
  const Values values = random_values(random);
  PassCase c(random, p, Pass::weight_gradient, values, random_zeros(random, options));
  Problem others = p;
  if (differ) lay_out_randomly(random, others, Pass::input_gradient);
  others.y = p.y;
  Operand w(p.dtype, shape_of_w(others), true);
  Operand x_gradient(p.dtype, shape_of_x(others), true);
  w.fill(random, c.values, false);
  for_each_term(others, [&](Index i, Index j, Index k) { x_gradient.add(i, c.y[k] * w[j]); });
  Problem both = p;
  both.w = others.w;
  both.x_gradient = others.x;
  both.w_gradient = p.w;
  options.algorithm = Algorithm::direct;
  const Operands operands{{.x = c.x.data(), .w = w.data(), .y = c.y.data()},
                          {.x = x_gradient.data(), .w = c.w.data(), .bias = c.bias.data()}};
  const auto run = [&](int threads) {
    for (Operand* result : {&x_gradient, &c.w, &c.bias}) result->clear();
    cpu::run(both, Pass::both_gradients, operands, options, threads);
    return std::tuple(x_gradient.snapshot(), c.w.snapshot(), c.bias.snapshot());
  };
  if (run(1) != run(random_threads(random)) && c.values != Values::non_finite) {
    throw std::runtime_error("both gradients depend on the threads");
  }
  c.check();
  x_gradient.check(c.values, c.bound, false);
}

// Few random problems are pointwise or depthwise, as the sweeps and the stencils need.
void check_thin(Random& random, cpu::Options options, double most_work, std::string& description) {
  using enum cpu::VectorAxis;
  const bool pointwise = random.one_in(3);
  options.family = pointwise ? Family::direct : Family::depthwise;
  options.vectors = random.pick({positions, pointwise ? channels : groups});
  Problem problem;
  do {
    problem = random_shape(random);
    if (!pointwise) problem.groups *= std::max<Index>(1, std::exchange(problem.in_channels, 1));
    (pointwise ? problem.groups : problem.out_channels) = 1;
    if (!pointwise && random.one_in(3)) {  // The usual kernel, which some stencils walk.
      problem.axes[0] = {};
      if (problem.rank > 1) {
        problem.axes[1] = random_axis(random, random.pick({1, 2, 3, 3}), random.pick({1, 1, 2}),
                                      random.between(1, 20));
      }
      problem.axes[2] = random_axis(random, 3, 1, random.between(9, 70));
    }
    for (Axis& axis : problem.axes) {
      if (pointwise) axis = {.input = axis.input, .output = axis.input};
    }
  } while (work_of(problem) > most_work);
  for (const Pass pass : {Pass::forward, Pass::input_gradient, Pass::weight_gradient}) {
    lay_out_randomly(random, problem, pass);
    description +=
        "then pass " + std::to_string(static_cast<int>(pass)) + " of " + describe(problem) + "\n";
    if (!pointwise) check_case(random, problem, pass, options, false);
  }
  check_both_gradients(random, problem, options);
}

// Zeros are skipped in whole vectors of channels that lie side by side.
void check_sparse(Random& random, const std::string& isa, std::string& description) {
  const bool pointwise = random.one_in(2);
  const double most_work = random.one_in(10) ? 6e7 : 4e6;
  Problem problem;
  do {
    problem = random_shape(random);
    problem.groups = random.pick({1, 1, 1, 2});
    problem.in_channels = random.pick({16, 32, 48, 80, 128, 272, 37});
    problem.out_channels = random.pick({16, 32, 48, 80, 128, 272, 37, 100});
    for (Axis& axis : problem.axes) {
      const Index stride = random.pick({1, 1, 1, 1, 2});
      if (pointwise)
        axis = {.input = axis.input, .output = ceil_div(axis.input, stride), .stride = stride};
    }
  } while (work_of(problem) > most_work);
  const cpu::Options options{
      .family = Family::direct,
      .isa = isa,
      .vectors = cpu::VectorAxis::channels,
      .densities = cpu::Densities{random.pick({0, 1, 1, 4}), random.pick({0, 1, 4, 8})}};
  for (const Pass pass : {Pass::forward, Pass::input_gradient, Pass::weight_gradient}) {
    do lay_out_randomly(random, problem, pass);
    while (problem.x.channel != 1 || problem.y.channel != 1);
    description += "then with zeros, pass " + std::to_string(static_cast<int>(pass)) + " of " +
                   describe(problem) + "\n";
    check_case(random, problem, pass, options, false);
  }
  check_both_gradients(random, problem, options);
}

// Random problems are too small for a result to be streamed past the caches. The variant's bits
// choose a depthwise or a pointwise layer, and its layout.
void check_streamed(Random& random, Index variant) {
  constexpr Index kWide = 48, kThin = 2, kWidth = 208;
  const bool depthwise = variant / 2 % 2 == 0, planar = variant % 2 == 0;
  const Index height = random.pick({141, 142});
  const cpu::Options options{
      .family = depthwise ? Family::depthwise : Family::direct,
      .vectors = depthwise ? cpu::VectorAxis::groups : cpu::kVectorAxes[planar ? 1 : 0]};
  const auto strides = [&](Index channels) -> ActivationStrides {
    if (planar) return {channels * height * kWidth, height * kWidth, {0, kWidth, 1}};
    return {channels * height * kWidth, 1, {0, kWidth * channels, channels}};
  };
  for (const Pass pass : {Pass::forward, Pass::both_gradients}) {
    Problem p{.rank = 2, .batch = 3};
    p.axes[1] = {.input = height, .output = height};
    p.axes[2] = {
        .input = kWidth, .output = kWidth, .kernel = depthwise ? 2 : 1, .pad = depthwise ? 1 : 0};
    if (depthwise) {
      p.groups = kWide;
    } else {
      p.in_channels = pass == Pass::forward ? kThin : kWide;
      p.out_channels = pass == Pass::forward ? kWide : kThin;
    }
    p.x = strides(p.groups * p.in_channels);
    p.y = strides(p.groups * p.out_channels);
    p.w = {p.taps(), p.in_channels * p.taps(), p.taps(), {0, 0, 1}};
    if (pass == Pass::forward) {
      check_case(random, p, pass, options, false);
    } else {
      check_both_gradients(random, p, options, false);
    }
  }
}

// Winograd's method streams squares in place, or a staged tile if the positions lie far apart.
void check_streamed_squares(Random& random, bool staged) {
  const Index channels = staged ? 144 : 32, height = random.pick({141, 142}),
              width = staged ? 209 : 931;
  Problem p{.rank = 2, .in_channels = 1, .out_channels = channels};
  p.axes[1] = {.input = height, .output = height, .kernel = 3, .pad = 1};
  p.axes[2] = {.input = width, .output = width, .kernel = 3, .pad = 1};
  p.x = {0, 1, {0, width, 1}};
  p.y = {0, 1, {0, width * channels, channels}};
  p.w = {0, p.taps(), p.taps(), {0, 3, 1}};
  check_case(random, p, Pass::forward, {.family = Family::winograd}, true);
}

// Nor have they the weights of a wide linear layer.
void check_wide(Random& random, const std::string& isa, Pass pass) {
  const Index inputs = random.pick({600, 1301}), outputs = inputs == 600 ? 1328 : 605;
  const Index positions = random.between(7, 20);
  Problem p{.dtype = random.pick({DType::float32, DType::float64, DType::bfloat16}),
            .in_channels = inputs,
            .out_channels = outputs,
            .x = {0, 1, {0, 0, inputs + 3}},
            .w = {.out = inputs, .in = 1},
            .y = {0, 1, {0, 0, outputs + 3}}};
  p.axes[2] = {.input = positions, .output = positions};
  check_case(random, p, pass, {.isa = isa, .vectors = cpu::VectorAxis::channels}, false);
}

std::string current_case;

// One in three is pointwise, which few random problems are.
void check_unit(Index seed, const std::string& isa) {
  Random random(~seed);
  const cpu::Options options{
      .family = Family::direct, .isa = isa, .vectors = cpu::VectorAxis::channels};
  const auto pass = static_cast<Pass>(random.between(0, 2));
  const bool pointwise = random.one_in(3);
  const double most_work = random.one_in(25) ? 2e7 : 1e6;
  Problem problem, padded;
  do {
    problem = random_shape(random);
    for (Axis& axis : problem.axes) {
      if (pointwise) axis = {.input = axis.input, .output = axis.input};
    }
    padded = problem;  // A stand-in takes its time over spare lanes too.
    Index& columns = pass == Pass::input_gradient ? padded.in_channels : padded.out_channels;
    columns = round_up(columns, cpu::kSumLanes);
  } while (work_of(padded) > most_work);
  problem.dtype = DType::bfloat16;
  lay_out_randomly(random, problem, pass);
  current_case += "then pass " + std::to_string(static_cast<int>(pass)) + " on " + isa + " of " +
                  describe(problem) + "\n" + cpu::plan(problem, pass, options).tiles + "\n";
  check_case(random, problem, pass, options, false);
  if (pass == Pass::weight_gradient && random.one_in(4)) {
    check_both_gradients(random, problem, {.isa = isa, .vectors = options.vectors});
  }
}

// A guard page was touched.
void report_crash(int /*signal*/) {
  [[maybe_unused]] const auto written =
      write(STDERR_FILENO, current_case.data(), current_case.size());
  std::abort();
}

// Prints how often each method and variant ran, and returns how many never did.
Index count_unreached(const std::map<std::string, Notes>& notes_by_isa, bool of_units) {
  Index unreached = 0;
  const auto report = [&](const char* what, bool on_every_isa) {
    std::printf("%-32s", what);
    Index isas = 0;
    for (const auto& [isa, notes] : notes_by_isa) {
      const Index cases = notes.contains(what) ? notes.at(what) : 0;
      std::printf(" %s %-6lld", isa.c_str(), static_cast<long long>(cases));
      isas += cases > 0 ? 1 : 0;
    }
    const bool reached = on_every_isa ? isas == std::ssize(notes_by_isa) : isas > 0;
    std::puts(reached ? "" : " NOT REACHED");
    unreached += reached ? 0 : 1;
  };
  for (const cpu::Method& method : cpu::methods()) {
    if (is_on_unit(method) == of_units) report(method.name, true);
  }
  if (of_units) {
    for (const char* variant : kVariantsOfUnits) report(variant, true);
    for (const char* variant : {"pairs with dropped rows", "several chunks"})
      report(variant, false);
  } else {
    for (const char* variant : kVariants) report(variant, false);
  }
  return unreached;
}

int run_cases(Index count, Index first_seed) {
  std::signal(SIGSEGV, report_crash);
  const std::vector<std::string> stand_ins = cpu::stand_in_isas();
  std::vector<std::string> isas, units;
  for (const std::string& isa : cpu::available_isas()) {
    if (cpu::unit_for(isa) == nullptr) {
      isas.push_back(isa);
    } else if (isa != "amx" || cpu::request_amx()) {
      units.push_back(isa);  // If it fails its own check, its methods are never reached.
    } else {
      std::puts("Linux refuses AMX, so only its stand-in is tested.");
    }
  }
  const Index lanes = cpu::kernels_for("", DType::float32).lanes;
  std::map<std::string, Notes> notes_by_isa, notes_by_unit;
  std::map<std::string, Index> cases_by_isa;
  Index failures = 0;
  const auto attempt = [&failures](Notes& notes, const auto& check) {
    const cpu::Trace trace;
    try {
      check(trace);
    } catch (const std::runtime_error& error) {
      ++failures;
      std::printf("%s: %s", error.what(), current_case.c_str());
    }
    for (const auto& [what, times] : trace.seen.notes) ++notes[what];
  };
  for (Index seed = first_seed; seed < first_seed + count; ++seed) {
    Random random(seed);
    const auto pass = static_cast<Pass>(random.between(0, 2));
    cpu::Options options{.isa = isas[random.between(0, std::ssize(isas) - 1)]};
    if (!random.one_in(4)) {
      options.family =
          random.pick({Family::direct, Family::direct, Family::depthwise, Family::winograd});
      options.vectors = cpu::kVectorAxes[random.between(0, std::ssize(cpu::kVectorAxes) - 1)];
    }
    // A few cases are large enough for several boxes, blocks and chunks at once.
    const double most_work = random.one_in(25) ? 6e7 : 2e6;
    Problem problem;
    Plan plan;
    do {
      problem = random_problem(random, pass, most_work);
      plan = cpu::plan(problem, pass, options);
    } while (options.family.value_or(plan.family) != plan.family && plan.tasks > 0);
    current_case = "seed " + std::to_string(seed) + ", pass " +
                   std::to_string(static_cast<int>(pass)) + ", " + options.isa + "\n" +
                   describe(problem) + "\n" + std::string(name(plan.family)) + ": " + plan.tiles +
                   "; " + plan.reason + "\n";
    attempt(notes_by_isa[options.isa], [&](const cpu::Trace& trace) {
      check_case(random, problem, pass, options, plan.family == Family::winograd);
      if (random.one_in(8)) check_thin(random, options, most_work, current_case);
      if (pass != Pass::weight_gradient && cases_by_isa[options.isa]++ % kCasesForOneWide == 100) {
        current_case += "then a wide linear layer\n";
        check_wide(random, options.isa, pass);
      }
      if ((seed + 1) % kCasesForOneStreamed == 0) {
        const Index variant = seed / kCasesForOneStreamed;
        check_streamed(random, variant);
        // Vectors of half a line are streamed only in pairs of channels.
        const bool streams = lanes == 16 || (lanes == 8 && variant % 4 == 3);
        if (streams && !trace.seen.notes.contains("streamed"))
          throw std::runtime_error("nothing was streamed");
      }
      if ((seed + 1) % kCasesForOneStreamed == kCasesForOneStreamed / 2) {
        current_case += "then streamed squares\n";
        check_streamed_squares(random, seed / kCasesForOneStreamed % 2 == 1);
        if (lanes == 16 && !trace.seen.notes.contains("streamed"))
          throw std::runtime_error("no square was streamed");
      }
      if (seed % kCasesForOneSparse == 0) check_sparse(random, options.isa, current_case);
      if (pass == Pass::weight_gradient && plan.family != Family::winograd) {
        current_case += "then both gradients\n";
        check_both_gradients(random, problem, options);
      }
    });
    if (seed % kCasesForOneOnUnit != 0) continue;
    // A stand-in, in turn, and each real unit. Which case they get doesn't depend on the host.
    std::vector<std::string> chosen = units;
    chosen.push_back(stand_ins[seed / kCasesForOneOnUnit % stand_ins.size()]);
    for (const std::string& isa : chosen) {
      attempt(notes_by_unit[isa], [&](const cpu::Trace& /*trace*/) { check_unit(seed, isa); });
    }
  }
  const bool reached_all =
      count < kCasesToReachAll ||
      count_unreached(notes_by_isa, false) + count_unreached(notes_by_unit, true) == 0;
  std::printf("%lld of %lld cases failed\n", static_cast<long long>(failures),
              static_cast<long long>(count));
  return failures == 0 && reached_all ? 0 : 1;
}

}  // namespace
}  // namespace tileconv::test

int main(int argc, char** argv) {
  if (argc < 2) {
    std::puts("usage: cpu_differential CASES [FIRST_SEED]");
    return 2;
  }
  return tileconv::test::run_cases(std::stoll(argv[1]), argc > 2 ? std::stoll(argv[2]) : 0);
}
