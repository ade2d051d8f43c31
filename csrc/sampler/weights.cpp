#include "sampler/weights.h"

#include <cstdio>
#include <limits>
#include <stdexcept>

namespace tileconv::sampler {
namespace {

[[noreturn]] void refuse(const std::string& name, Index item, double weight) {
  std::string value(32, '\0');
  value.resize(std::snprintf(value.data(), value.size(), "%g", weight));
  throw std::invalid_argument(name + " must be finite and not negative, but " + name + "[" +
                              std::to_string(item) + "] is " + value);
}

}  // namespace

WeightFacts check_weights(std::span<const double> weights, const std::string& name,
                          Interrupt& interrupt) {
  if (weights.empty()) throw std::invalid_argument(name + " is empty");
  WeightFacts facts;
  double largest = 0;
  for (Index item = 0; item < std::ssize(weights); ++item) {
    const double weight = weights[item];
    const bool valid = weight >= 0 && weight <= std::numeric_limits<double>::max();
    if (!valid) refuse(name, item, weight);
    facts.positive_count += weight > 0 ? 1 : 0;
    if (weight > largest) {
      largest = weight;
      facts.heaviest = item;
    }
    interrupt.tick();
  }
  if (facts.positive_count == 0) {
    throw std::invalid_argument(name + " must hold a positive value, but all " +
                                std::to_string(weights.size()) + " are zero");
  }
  return facts;
}

}  // namespace tileconv::sampler
