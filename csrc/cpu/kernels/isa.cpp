#include "cpu/kernels/isa.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "cpu/kernels/norm.h"
#include "cpu/kernels/unit.h"
#include "cpu/runtime/amx.h"
#include "cpu/runtime/threads.h"

#if defined(TILECONV_HAS_UNITS)
#include <cpuid.h>
#endif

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

namespace units {
extern const UnitKernels kDotProducts, kAmx;
}
namespace stand_ins {
extern const UnitKernels kDotProducts, kAmx;
}

namespace {

struct Target {
  std::string name;
  const InstructionSet* kernels;
  const NormKernels* norms;  // For float32 and float64.
  const Unit* unit = nullptr;
};

Target with_unit(const Target& base, const char* name, const Unit& unit) {
  return {name, base.kernels, base.norms, &unit};
}

#if defined(TILECONV_HAS_UNITS)
// `found` holds avx512 alone. Older compilers' __builtin_cpu_supports doesn't know the units.
void add_units(std::vector<Target>& found) {
  constexpr unsigned kFeatures = 7, kAmxBits = 1U << 22 | 1U << 24, kDotProductsBit = 1U << 5;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __cpuid_count(kFeatures, 0, eax, ebx, ecx, edx);
  const bool has_amx = (edx & kAmxBits) == kAmxBits;
  if (eax < 1) return;
  __cpuid_count(kFeatures, 1, eax, ebx, ecx, edx);
  if ((eax & kDotProductsBit) == 0) return;
  // On Intel's CPUs, VDPBF16PS takes at least as long as the two FMAs that it replaces.
  const bool beats_float32 = !__builtin_cpu_is("intel");
  static const Unit dot_products(units::kDotProducts);
  static const Unit amx(units::kAmx, request_amx, beats_float32 ? &dot_products : nullptr);
  const Target base = found.front();
  found.insert(beats_float32 ? found.begin() : found.end(),
               with_unit(base, "avx512_bf16", dot_products));
  if (has_amx) found.insert(found.begin(), with_unit(base, "amx", amx));
}
#endif

std::vector<Target> find_targets() {
  std::vector<Target> found;
#if defined(__x86_64__)
  // These also ask whether the operating system saves the registers. F16C came before AVX2.
  const bool has_bmi = __builtin_cpu_supports("bmi");
#if !defined(TILECONV_PORTABLE512)
  if (has_bmi && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512::kInstructionSet, avx512::kNormKernels});
#if defined(TILECONV_HAS_UNITS)
    add_units(found);
#endif
  }
#endif
  if (has_bmi && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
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

const std::vector<Target>& stand_in_targets() {
  static const Unit dot_products(stand_ins::kDotProducts);
  static const Unit amx(stand_ins::kAmx, nullptr, &dot_products);
  static const std::vector<Target> all = {
      with_unit(targets().front(), "amx_stand_in", amx),
      with_unit(targets().front(), "avx512_bf16_stand_in", dot_products)};
  return all;
}

std::vector<std::string> names_of(const std::vector<Target>& some) {
  std::vector<std::string> names;
  names.reserve(some.size());
  for (const Target& target : some) names.push_back(target.name);
  return names;
}

const Target& find_target(const std::string& name, const std::string& argument) {
  std::string choices;
  for (const Target& target : targets()) {
    if (target.name == name) return target;
    choices += (choices.empty() ? "" : ", ") + target.name;
  }
  for (const Target& target : stand_in_targets()) {
    if (target.name == name) return target;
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

const Target& target_for(const std::string& isa) {
  return isa.empty() ? default_target() : find_target(isa, "isa");
}

}  // namespace

std::vector<std::string> available_isas() { return names_of(targets()); }
std::vector<std::string> stand_in_isas() { return names_of(stand_in_targets()); }

const std::string& default_isa() { return default_target().name; }

const Kernels& kernels_for(const std::string& isa, DType dtype) {
  const InstructionSet& set = *target_for(isa).kernels;
  return dtype == DType::float64 ? set.float64 : set.float32;
}

const Unit* unit_for(const std::string& isa) { return target_for(isa).unit; }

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
