// Compares the CPU passes with a plain loop in float64, on seeded cases.
//
//   cpu_differential CASES [FIRST_SEED]
//
// Each case draws a pass, an instruction set, a family and its lanes. It also checks that nothing
// outside the result is touched, and that another number of threads gives the same bits.
#include <csignal>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

#include "cpu/convolution.h"
#include "guarded_tensor.h"
#include "random_problem.h"

namespace tileconv::test {
namespace {

enum class Values : std::uint8_t { signed_reals, positive_reals, integers, non_finite };

// Float64 values, by their offsets in a tensor.
class Doubles {
 public:
  explicit Doubles(const GuardedTensor& tensor)
      : lowest_(tensor.lowest()), values_(tensor.span()) {}
  double& operator[](Index offset) { return values_[offset - lowest_]; }

 private:
  Index lowest_;
  std::vector<double> values_;
};

Doubles fill(GuardedTensor& tensor, Values values, bool plant, Random& random) {
  for (const Index offset : tensor.offsets()) {
    const double real = random.uniform();
    if (values == Values::integers) {
      tensor.set(offset, std::round(2 * real));
    } else {
      // Kept from zero, which would hide an infinity.
      tensor.set(offset, values == Values::positive_reals ? std::abs(real)
                                                          : real + std::copysign(0.01, real));
    }
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (Index left = random.between(1, 3); plant && !tensor.offsets().empty() && left > 0; --left) {
    const Index offset = tensor.offsets()[random.between(0, std::ssize(tensor.offsets()) - 1)];
    tensor.set(offset, random.pick({kInfinity, -kInfinity, std::nan("")}));
  }
  Doubles result(tensor);
  for (const Index offset : tensor.offsets()) result[offset] = tensor.get(offset);
  return result;
}

// A result, with the sum of its terms and of their sizes.
struct Expected {
  explicit Expected(GuardedTensor& tensor) : tensor(tensor), sum(tensor), size(tensor) {}
  void add(Index offset, double term) {
    sum[offset] += term;
    size[offset] += std::abs(term);
  }

  // Winograd's error is that of its square, which may be larger than the element's own terms.
  void check(DType dtype, Values values, bool winograd) {
    const double bound = dtype == DType::float64 ? 1e-13 : 1e-5;
    double largest = 1;
    for (const Index offset : tensor.offsets()) {
      if (std::isfinite(size[offset])) largest = std::max(largest, size[offset]);
    }
    for (const Index offset : tensor.offsets()) {
      const double got = tensor.get(offset);
      const double wanted = rounded(dtype, sum[offset]);
      if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
      if (std::isfinite(wanted) && (winograd || values != Values::integers)) {
        const double allowed = bound * (winograd ? 2 * largest : size[offset]);
        if (std::abs(got - sum[offset]) <= allowed + last_place(dtype, wanted)) continue;
      }
      throw std::runtime_error("offset " + std::to_string(offset) + " is " + std::to_string(got) +
                               ", not " + std::to_string(wanted));
    }
    if (!tensor.gaps_untouched()) throw std::runtime_error("a gap in the result was written");
  }

  GuardedTensor& tensor;
  Doubles sum, size;
};

// Calls visit(offset, channel) for each element of an activation.
template <class Visit>
void for_each_element(const GuardedTensor& tensor, const Shape& shape, Visit visit) {
  for (Index i = 0; i < std::ssize(tensor.offsets()); ++i) {
    visit(tensor.offsets()[i], i / volume(shape.size) % shape.outer_size[1]);
  }
}

void check_case(Random& random, const Problem& p, Pass pass, cpu::Options options, bool winograd) {
  const auto values = random.pick({Values::signed_reals, Values::signed_reals,
                                   Values::positive_reals, Values::integers, Values::non_finite});
  const bool reduces = pass == Pass::weight_gradient;
  const Shape biased = pass == Pass::input_gradient ? shape_of_x(p) : shape_of_y(p);
  GuardedTensor x(p.dtype, shape_of_x(p), !random.one_in(4));
  GuardedTensor w(p.dtype, shape_of_w(p), !random.one_in(4));
  GuardedTensor y(p.dtype, shape_of_y(p), !random.one_in(4));
  GuardedTensor bias(p.dtype, shape_of_bias(biased.outer_size[1]), true);
  void* bias_data = random.one_in(2) ? bias.data() : nullptr;
  // Padding counts as real zeros, which the reference skips, so nothing infinite may meet it.
  const bool plant = values == Values::non_finite;
  Doubles xs = fill(x, values, plant, random);
  Doubles ws = fill(w, values, false, random);
  Doubles ys = fill(y, values, plant && (!reduces || !reads_padding(p)), random);
  Doubles biases = fill(bias, values, false, random);

  Expected result(reduces ? w : (pass == Pass::forward ? y : x));
  Expected bias_result(bias);
  if (pass == Pass::forward) {
    for_each_term(p, [&](Index i, Index j, Index k) { result.add(k, xs[i] * ws[j]); });
  } else if (pass == Pass::input_gradient) {
    for_each_term(p, [&](Index i, Index j, Index k) { result.add(i, ys[k] * ws[j]); });
  } else {
    for_each_term(p, [&](Index i, Index j, Index k) { result.add(j, xs[i] * ys[k]); });
    for_each_element(y, biased,
                     [&](Index offset, Index channel) { bias_result.add(channel, ys[offset]); });
  }
  if (!reduces && bias_data != nullptr) {
    for_each_element(result.tensor, biased,
                     [&](Index offset, Index channel) { result.add(offset, biases[channel]); });
  }

  const auto run = [&](int threads) {
    options.threads = threads;
    result.tensor.clear();
    if (pass == Pass::forward) cpu::forward(p, x.data(), w.data(), bias_data, y.data(), options);
    if (pass == Pass::input_gradient)
      cpu::input_gradient(p, y.data(), w.data(), bias_data, x.data(), options);
    if (reduces) {
      bias.clear();
      cpu::weight_gradient(p, x.data(), y.data(), w.data(), bias_data, options);
    }
    return std::pair(result.tensor.snapshot(), bias.snapshot());
  };
  // Which NaN comes out depends on the order of operands, and that on the register tile.
  if (run(1) != run(random.pick({2, 3, 3, 16})) && !plant) {
    throw std::runtime_error("the bits depend on the threads");
  }
  result.check(p.dtype, values, winograd);
  if (!reduces) return;
  if (bias_data == nullptr) cpu::bias_gradient(p, y.data(), bias.data(), options);
  bias_result.check(p.dtype, values, false);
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
