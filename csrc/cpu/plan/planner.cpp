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
  // Along a sequence, noise would leak from the future into the past.
  const bool may_leak = options.algorithm != Algorithm::direct && job.problem.rank > 1;
  return method.primitive == primitive_of(job.pass) && (may_leak || !method.leaks) &&
         !(options.non_finite && method.spreads_non_finite);
}

std::string words_for(VectorAxis vectors) {
  if (vectors == VectorAxis::channels) return "output channels";
  if (vectors == VectorAxis::weights) return "weights";
  return vectors == VectorAxis::positions ? "positions" : "groups";
}

}  // namespace

bool overruled(const Method& method, const Options& options) {
  return options.family.value_or(method.family) != method.family ||
         options.vectors.value_or(method.vectors) != method.vectors;
}

std::vector<Candidate> rank_methods(Job job, const Options& options) {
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
    return std::tuple(options.family.value_or(method.family) != method.family,
                      overruled(method, options), candidate.estimate.wastes_scratch,
                      candidate.estimate.cost.cycles());
  });
  return candidates;
}

std::unique_ptr<Driver> plan_driver(Job job, const Candidate& candidate) {
  job.vectors = candidate.method->vectors;
  job.cycles = candidate.estimate.cost.cycles();
  return candidate.method->implementation.plan(job);
}

std::string reason_for(const std::vector<Candidate>& ranked) {
  const auto cycles = [](const Candidate& candidate) { return candidate.estimate.cost.cycles(); };
  std::string reason = "vectors run across " + words_for(ranked[0].method->vectors);
  if (ranked.size() == 1) return reason;
  const Candidate& rival = *std::ranges::min_element(ranked.begin() + 1, ranked.end(), {}, cycles);
  return reason + "; " + std::string(name(rival.method->family)) + " across " +
         words_for(rival.method->vectors) + " would take an estimated " +
         std::to_string(std::llround(100 * cycles(rival) / cycles(ranked[0]))) + "% of the time";
}

}  // namespace tileconv::cpu
