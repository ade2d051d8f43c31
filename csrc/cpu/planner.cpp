#include "cpu/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "cpu/cost.h"

namespace tileconv::cpu {
namespace {

bool can_run(Family family, Lanes lanes, bool winograd_allowed) {
  if (family == Family::direct) return lanes != Lanes::groups;
  if (family == Family::depthwise) return lanes == Lanes::groups;
  return lanes != Lanes::positions && winograd_allowed;
}

template <class Visit>
void for_each_candidate(const Job& job, Pass pass, bool winograd_allowed, Visit visit) {
  for (const Family family : kFamilies) {
    for (const Lanes lanes : kAllLanes) {
      if (!can_run(family, lanes, winograd_allowed)) continue;
      const std::optional<double> cycles = estimate_cycles(job, pass, family, lanes);
      if (cycles) visit(Choice{family, lanes, *cycles});
    }
  }
}

std::string_view words_for(Lanes lanes) {
  if (lanes == Lanes::channels) return "output channels";
  return lanes == Lanes::positions ? "positions" : "groups";
}

}  // namespace

Choice choose(const Job& job, Pass pass, const Options& options, bool winograd_allowed,
              bool exact) {
  Choice best;
  std::pair<int, double> lowest{std::numeric_limits<int>::max(), 0};
  for_each_candidate(job, pass, winograd_allowed && !exact, [&](const Choice& choice) {
    if (exact && pass == Pass::weight_gradient && choice.lanes == Lanes::positions) return;
    const int wishes_denied = 2 * int{options.family.value_or(choice.family) != choice.family} +
                              int{options.lanes.value_or(choice.lanes) != choice.lanes};
    const std::pair rank{wishes_denied, choice.cycles};
    if (rank >= lowest) return;
    lowest = rank;
    best = choice;
  });
  return best;
}

const Driver& driver_for(Family family, Pass pass) {
  const bool reduces = pass == Pass::weight_gradient;
  if (family == Family::winograd) return reduces ? kWinogradReduce : kWinogradCorrelate;
  return reduces ? kDirectReduce : kDirectCorrelate;
}

std::string reason_for(const Choice& choice, const Job& job, Pass pass, bool winograd_allowed) {
  std::optional<Choice> rival;
  for_each_candidate(job, pass, winograd_allowed, [&](const Choice& other) {
    const bool same = other.family == choice.family && other.lanes == choice.lanes;
    if (!same && (!rival || other.cycles < rival->cycles)) rival = other;
  });
  std::string reason = "vectors run across " + std::string(words_for(choice.lanes));
  if (!rival) return reason;
  const auto percent = std::llround(100 * rival->cycles / choice.cycles);
  return reason + "; " + std::string(name(rival->family)) + " across " +
         std::string(words_for(rival->lanes)) + " would take an estimated " +
         std::to_string(percent) + "% of the time";
}

}  // namespace tileconv::cpu
