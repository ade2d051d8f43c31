// The check that weights, shares and repeat factors all pass.
#pragma once

#include <span>
#include <string>

#include "sampler/interrupt.h"

namespace tileconv::sampler {

struct WeightFacts {
  Index heaviest = 0;  // The first item with the largest weight.
  Index positive_count = 0;
};

// Throws std::invalid_argument, with `name` and the index, unless all weights are finite and not
// negative, and one is positive.
WeightFacts check_weights(std::span<const double> weights, const std::string& name,
                          Interrupt& interrupt);

}  // namespace tileconv::sampler
