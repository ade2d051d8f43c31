#include "cpu/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace tileconv::cpu {
namespace {

Primitive primitive_of(Pass pass) {
  if (pass == Pass::both_gradients) return Primitive::sweep;
  return pass == Pass::weight_gradient ? Primitive::reduce : Primitive::correlate;
}

bool allowed(const Method& method, const Job& job, const Options& options) {
  return method.primitive == primitive_of(job.pass) &&
         (may_leak(options, job.problem) || !method.leaks) &&
         !(options.non_finite && method.spreads_non_finite);
}

std::string words_for(const Candidate& candidate) {
  const VectorAxis vectors = candidate.method->vectors;
  if (candidate.estimate.unit != nullptr) return "output channels, in pairs of bfloat16";
  if (vectors == VectorAxis::channels) return "output channels";
  if (vectors == VectorAxis::weights) return "weights";
  return vectors == VectorAxis::positions ? "positions" : "groups";
}

}  // namespace

bool overruled(const Method& method, const Options& options) {
  return options.family.value_or(method.family) != method.family ||
         options.vectors.value_or(method.vectors) != method.vectors;
}

std::vector<Candidate> rank_methods(const Job& job, const Options& options) {
  const bool has_pairs = job.problem.dtype == DType::bfloat16;
  return rank_methods(job, options, has_pairs ? unit_for(options.isa) : nullptr);
}

std::vector<Candidate> rank_methods(Job job, const Options& options, const Unit* unit) {
  job.unit = unit != nullptr ? &unit->kernels : nullptr;
  std::vector<Candidate> candidates;
  for (const Method& method : methods()) {
    if (!allowed(method, job, options)) continue;
    job.vectors = method.vectors;
    if (auto estimate = method.implementation.estimate(job)) {
      candidates.push_back({&method, std::move(*estimate)});
    }
  }
  std::ranges::stable_sort(candidates, {}, [&](const Candidate& candidate) {
    const Method& method = *candidate.method;
    // A test that asks for vectors across channels gets the unit's. Other sets have the rest.
    const bool lacks_unit = options.vectors == method.vectors && candidate.estimate.unit == nullptr;
    return std::tuple(options.family.value_or(method.family) != method.family,
                      overruled(method, options), candidate.estimate.wastes_scratch, lacks_unit,
                      candidate.estimate.cost.cycles());
  });
  const bool wants_unit = !candidates.empty() && candidates[0].estimate.unit != nullptr;
  if (wants_unit && !unit->usable()) return rank_methods(job, options, unit->next);
  return candidates;
}

std::unique_ptr<Driver> plan_driver(Job job, const Candidate& candidate) {
  job.vectors = candidate.method->vectors;
  job.unit = candidate.estimate.unit;
  job.cycles = candidate.estimate.cost.cycles();
  return candidate.method->implementation.plan(job);
}

std::string reason_for(const std::vector<Candidate>& ranked) {
  const auto cycles = [](const Candidate& candidate) { return candidate.estimate.cost.cycles(); };
  std::string reason = "vectors run across " + words_for(ranked[0]);
  if (ranked.size() == 1) return reason;
  const Candidate& rival = *std::ranges::min_element(ranked.begin() + 1, ranked.end(), {}, cycles);
  return reason + "; " + std::string(name(rival.method->family)) + " across " + words_for(rival) +
         " would take an estimated " +
         std::to_string(std::llround(100 * cycles(rival) / cycles(ranked[0]))) + "% of the time";
}

}  // namespace tileconv::cpu
