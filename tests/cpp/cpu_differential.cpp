// Compares the CPU passes with a plain loop in float64, on seeded cases.
//
//   cpu_differential CASES [FIRST_SEED]
//
// Each case draws a pass, an instruction set, a family and its lanes. It also checks that nothing
// outside the result is touched, and that another number of threads gives the same bits.
#include <csignal>
#include <cstdio>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "cpu/convolution.h"
#include "pass_case.h"

namespace tileconv::test {
namespace {

void check_case(Random& random, const Problem& p, Pass pass, cpu::Options options, bool winograd) {
  PassCase c(random, p, pass, random_values(random));
  void* bias = c.has_bias ? c.bias.data() : nullptr;
  const auto run = [&](int threads) {
    options.threads = threads;
    c.result().clear();
    if (pass == Pass::forward) {
      cpu::forward(p, c.x.data(), c.w.data(), bias, c.y.data(), options);
    } else if (pass == Pass::input_gradient) {
      cpu::input_gradient(p, c.y.data(), c.w.data(), bias, c.x.data(), options);
    } else {
      c.bias.clear();
      cpu::weight_gradient(p, c.x.data(), c.y.data(), c.w.data(), bias, options);
      if (!c.has_bias) cpu::bias_gradient(p, c.y.data(), c.bias.data(), options);
    }
    return std::pair(c.result().snapshot(), c.bias.snapshot());
  };
  // Which NaN comes out depends on the order of operands, and that on the register tile.
  if (run(1) != run(random.pick({2, 3, 3, 16})) && c.values != Values::non_finite) {
    throw std::runtime_error("the bits depend on the threads");
  }
  c.check(winograd);
}

// For a depthwise layer. False if the sweep declined.
bool check_both_gradients(Random& random, const Problem& p, cpu::Options options) {
  PassCase c(random, p, Pass::weight_gradient, random_values(random));
  Problem results = p;
  lay_out_randomly(random, results, Pass::input_gradient);
  Operand w(p.dtype, shape_of_w(results), true);
  Operand x_gradient(p.dtype, shape_of_x(results), true);
  w.fill(random, c.values, false);
  Problem reference = results;
  reference.y = p.y;
  for_each_term(reference, [&](Index i, Index j, Index k) { x_gradient.add(i, c.y[k] * w[j]); });
  Problem operands = p;
  operands.w = results.w;
  const GradientBuffers buffers{x_gradient.data(), results.x, c.w.data(), p.w, c.bias.data()};
  const auto run = [&](int threads) {
    options.threads = threads;
    const bool done =
        cpu::try_both_gradients(operands, c.x.data(), w.data(), c.y.data(), buffers, options);
    return done
               ? std::optional(std::tuple(x_gradient.snapshot(), c.w.snapshot(), c.bias.snapshot()))
               : std::nullopt;
  };
  const auto alone = run(1);
  if (alone != run(random.pick({2, 3, 16})))
    throw std::runtime_error("the sweep depends on the threads");
  if (!alone) return false;
  c.check();
  x_gradient.check(c.values, c.bound, false);
  return true;
}

Problem depthwise_with_unit_strides(Random& random, Problem problem) {
  problem.in_channels = problem.out_channels = 1;
  for (Axis& axis : problem.axes) {
    const Index kernel = axis.input > 1 ? std::max<Index>(2, axis.kernel) : 1;
    const Index halo = (kernel - 1) * axis.dilation;
    const Index pad = random.pick<Index>({0, halo, kernel / 2 * axis.dilation, axis.pad});
    const Index output = axis.input - random.pick<Index>({0, 0, 0, 1, 2, halo});
    axis = {axis.input, std::max<Index>(1, output), kernel, 1, axis.dilation, pad};
  }
  lay_out_randomly(random, problem, Pass::weight_gradient);
  return problem;
}

std::string current_case;

// A guard page was touched.
void report_crash(int /*signal*/) {
  [[maybe_unused]] const auto written =
      write(STDERR_FILENO, current_case.data(), current_case.size());
  std::abort();
}

int run_cases(Index count, Index first_seed) {
  std::signal(SIGSEGV, report_crash);
  const std::vector<std::string> isas = cpu::available_isas();
  std::map<std::string, Index> seen;
  Index failures = 0;
  for (Index seed = first_seed; seed < first_seed + count; ++seed) {
    Random random(seed);
    const auto pass = static_cast<Pass>(random.between(0, 2));
    cpu::Options options{.isa = isas[random.between(0, std::ssize(isas) - 1)]};
    if (!random.one_in(4)) {
      options.family =
          random.pick({Family::direct, Family::direct, Family::depthwise, Family::winograd});
      options.lanes = cpu::kAllLanes[random.between(0, 2)];
    }
    // A few cases are large enough for several tiles, chunks and slices at once.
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
    try {
      check_case(random, problem, pass, options, plan.family == Family::winograd);
      if (plan.family == Family::depthwise && pass == Pass::weight_gradient) {
        problem = depthwise_with_unit_strides(random, problem);
        current_case += "then both gradients of " + describe(problem) + "\n";
        if (work_of(problem) <= most_work && check_both_gradients(random, problem, options))
          ++seen["one sweep"];
      }
    } catch (const std::runtime_error& error) {
      ++failures;
      std::printf("%s: %s", error.what(), current_case.c_str());
    }
    ++seen[options.isa + " " + std::string(name(plan.family))];
  }
  for (const auto& [kind, cases] : seen)
    std::printf("%s: %lld\n", kind.c_str(), static_cast<long long>(cases));
  std::printf("%lld of %lld cases failed\n", static_cast<long long>(failures),
              static_cast<long long>(count));
  return failures == 0 ? 0 : 1;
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
