#include "cpu/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>

#include "cpu/cost.h"
#include "cpu/direct_tiles.h"
#include "cpu/scratch.h"
#include "cpu/winograd_tiles.h"

namespace tileconv::cpu {
namespace {

bool can_run(Family family, Lanes lanes, bool winograd_allowed) {
  if (family == Family::direct) return lanes != Lanes::groups;
  if (family == Family::depthwise) return lanes == Lanes::groups;
  return lanes != Lanes::positions && winograd_allowed;
}

// The smallest tile has every tap for a block of channels. With a huge kernel and few channels, its
// spare lanes would take many times the weights. Winograd's smallest tile has all points of every
// input channel.
bool wastes_scratch(const Job& job, const Choice& choice) {
  const Correlation& correlation = job.correlation;
  const View& weights = correlation.weights;
  const Index vector = job.kernels.lanes;
  const Blocking blocks = blocking_for(choice.lanes, vector);
  const Index most_elements = kThreadBytes / 4 / job.element_bytes();
  if (choice.family == Family::winograd) {
    const SquareShape shape = *square_shape(correlation);
    const Index terms = correlation.axes[0].taps * shape.part_count() * shape.strands[1];
    return kPoints * terms * correlation.input.channels * blocks.group_unit() > most_elements;
  }
  const Index block =
      blocks.lanes * input_blocking(choice.lanes, vector, correlation.input).channel_unit();
  return block > weights.groups * weights.channels * weights.size[0] &&
         block * correlation.taps() > most_elements;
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
              bool non_finite) {
  Choice best;
  using Rank = std::tuple<bool, bool, bool, double>;
  Rank lowest{true, true, true, std::numeric_limits<double>::infinity()};
  for_each_candidate(job, pass, winograd_allowed && !non_finite, [&](const Choice& choice) {
    if (non_finite && pass == Pass::weight_gradient && choice.lanes == Lanes::positions) return;
    const Rank rank{options.family.value_or(choice.family) != choice.family,
                    options.lanes.value_or(choice.lanes) != choice.lanes,
                    wastes_scratch(job, choice), choice.cycles};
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
