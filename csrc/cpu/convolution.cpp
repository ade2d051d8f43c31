#include "cpu/convolution.h"

#include <omp.h>

#include <memory>
#include <unordered_map>

#include "cpu/fusion.h"
#include "cpu/kernels/isa.h"
#include "cpu/plan/pass_plan.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// Enough for the layers of a large network, at a few sizes.
constexpr Index kKeptPlanBytes = 4 << 20;

struct Key {
  Problem problem;
  Pass pass;
  Options options;
  bool operator==(const Key&) const = default;
};

struct HashOfSizes {
  std::size_t operator()(const Key& key) const {
    constexpr std::size_t kPrime = 1000003;
    const Problem& p = key.problem;
    auto hash = static_cast<std::size_t>(key.pass);
    for (const Index size : {p.batch, p.groups, p.in_channels, p.out_channels, p.x.batch}) {
      hash = hash * kPrime + size;
    }
    for (const Axis& axis : p.axes) {
      for (const Index size : {axis.input, axis.output, axis.kernel}) hash = hash * kPrime + size;
    }
    return hash;
  }
};

std::shared_ptr<const PassPlan> kept_plan(const Key& key) {
  thread_local std::unordered_map<Key, std::shared_ptr<const PassPlan>, HashOfSizes> plans;
  thread_local Index bytes = 0;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  auto plan = std::make_shared<const PassPlan>(key.problem, key.pass, key.options);
  const Index more = plan->held_bytes() + Index{sizeof(Key) + sizeof(PassPlan)};
  if (more > kKeptPlanBytes) return plan;
  if (bytes + more > kKeptPlanBytes) {
    plans.clear();
    bytes = 0;
  }
  plans.emplace(key, plan);
  bytes += more;
  return plan;
}

// Whether zeros could spare more than it takes to look for them. The choice of a plan leaks: it
// lets the last bits of an output depend on data outside its window.
bool may_skip_zeros(const Problem& problem, const Options& options) {
  constexpr double kLeastTerms = 1e7;
  constexpr Index kLeastChannels = 32, kLeastPositions = 128;
  const double terms =
      real(y_layout(problem).elements()) * real(problem.in_channels) * real(problem.taps());
  return may_leak(options, problem) && terms >= kLeastTerms &&
         volume(y_layout(problem).size) >= kLeastPositions &&
         std::min(problem.in_channels, problem.out_channels) >= kLeastChannels &&
         problem.x.channel == 1 && problem.y.channel == 1;
}

}  // namespace

Options with_densities(Options options, const Problem& problem, Pass pass,
                       const Tensors<const void*>& read, const Prologue* prologue) {
  if (options.densities || !may_skip_zeros(problem, options)) return options;
  const Kernels& kernels = kernels_for(options.isa, problem.dtype);
  if (kernels.sparse_columns == 0) return options;
  Densities found;
  if (pass == Pass::forward || pass == Pass::weight_gradient || pass == Pass::both_gradients)
    found.x = density_of(kernels, {x_layout(problem, problem.x), read.x}, prologue);
  if (!options.corrects && (pass == Pass::input_gradient || pass == Pass::both_gradients))
    found.y = density_of(kernels, {y_layout(problem), read.y}, nullptr);
  options.densities = found;
  return options;
}

Plan plan(const Problem& problem, Pass pass, const Options& options) {
  const PassPlan usual(problem, pass, options);
  Plan result = usual.describe();
  if (may_skip_zeros(problem, options) && !options.densities) {
    Options halved = options;
    halved.densities = {kDense / 2, kDense / 2};
    if (PassPlan(problem, pass, halved).cycles() < usual.cycles())
      result.reason += "; if many values are zero, as after a ReLU, it skips them";
  }
  if (pass != Pass::input_gradient) return result;
  Problem both = problem;
  both.x_gradient = problem.x;
  both.w_gradient = problem.w;
  if (PassPlan(both, Pass::both_gradients, options).sweeps()) {
    result.reason += "; if the weight gradient is wanted too, both come from one sweep";
  }
  return result;
}

void run(const Problem& problem, Pass pass, const Operands& operands, const Options& options,
         int threads) {
  Trace* const trace = Trace::simulating();
  const double start = trace != nullptr ? omp_get_wtime() : 0;
  kept_plan({problem, pass, with_densities(options, problem, pass, operands.read, nullptr)})
      ->run(operands, threads);
  if (trace != nullptr) trace->seen.serial_seconds += omp_get_wtime() - start;
}

Fusible fusible(const Problem& problem, Pass pass, const Options& options) {
  return kept_plan({problem, pass, options})->fusible();
}

bool run_fused(const Fusion& fusion, const Problem& problem, Pass pass, const Operands& operands,
               const Options& options, int threads) {
  return kept_plan({problem, pass, options})->run_fused(fusion, operands, threads);
}

}  // namespace tileconv::cpu
