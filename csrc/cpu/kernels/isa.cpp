#include "cpu/kernels/isa.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "cpu/kernels/norm.h"
#include "cpu/runtime/threads.h"

#define TILECONV_DECLARE_TARGET(target)        \
  namespace target {                           \
  extern const InstructionSet kInstructionSet; \
  extern const NormKernels kNormKernels[2];    \
  }

namespace tileconv::cpu {

TILECONV_DECLARE_TARGET(avx512)
TILECONV_DECLARE_TARGET(avx2)
TILECONV_DECLARE_TARGET(neon)
TILECONV_DECLARE_TARGET(portable)
TILECONV_DECLARE_TARGET(portable512)

namespace {

struct Target {
  std::string name;
  const InstructionSet* kernels;
  const NormKernels* norms;  // For float32 and float64.
};

std::vector<Target> find_targets() {
  std::vector<Target> found;
#if defined(__x86_64__)
  // These also ask whether the operating system saves the registers. F16C came before AVX2.
#if !defined(TILECONV_PORTABLE512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512::kInstructionSet, avx512::kNormKernels});
  }
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", &avx2::kInstructionSet, avx2::kNormKernels});
  }
#elif defined(__aarch64__)
  found.push_back({"neon", &neon::kInstructionSet, neon::kNormKernels});
#endif
#if defined(TILECONV_PORTABLE512)
  found.push_back({"portable512", &portable512::kInstructionSet, portable512::kNormKernels});
#else
  found.push_back({"portable", &portable::kInstructionSet, portable::kNormKernels});
#endif
  return found;
}

const std::vector<Target>& targets() {
  static const std::vector<Target> found = find_targets();
  return found;
}

const Target& find_target(const std::string& name, const std::string& argument) {
  std::string choices;
  for (const Target& target : targets()) {
    if (target.name == name) return target;
    choices += (choices.empty() ? "" : ", ") + target.name;
  }
  throw std::invalid_argument(argument + " is '" + name + "', but this machine runs: " + choices);
}

const Target& default_target() {
  static const Target& chosen = []() -> const Target& {
    const char* name = std::getenv("TILECONV_ISA");  // NOLINT(concurrency-mt-unsafe)
    return name != nullptr && *name != '\0' ? find_target(name, "TILECONV_ISA") : targets().front();
  }();
  return chosen;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  names.reserve(targets().size());
  for (const Target& target : targets()) names.push_back(target.name);
  return names;
}

const std::string& default_isa() { return default_target().name; }

const Kernels& kernels_for(const std::string& isa, DType dtype) {
  const InstructionSet& set = *(isa.empty() ? default_target() : find_target(isa, "isa")).kernels;
  return dtype == DType::float64 ? set.float64 : set.float32;
}

const NormKernels& norm_kernels_for(const Kernels& kernels) {
  const bool wide = kernels.dtype == DType::float64;
  const auto owns = [&](const Target& target) {
    return &kernels == (wide ? &target.kernels->float64 : &target.kernels->float32);
  };
  return std::ranges::find_if(targets(), owns)->norms[wide ? 1 : 0];
}

double measure_fma_limit(int threads) {
  constexpr Index kRounds = Index{1} << 21;  // A few milliseconds.
  constexpr int kTrials = 30;
  const Kernels& kernels = kernels_for("", DType::float32);
  const double flop = kernels.spin_fma(kRounds) * threads;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for_each_task(threads, Team(threads), [&](Index /*task*/) { kernels.spin_fma(kRounds); });
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, flop / time.count());
  }
  return best;
}

}  // namespace tileconv::cpu
