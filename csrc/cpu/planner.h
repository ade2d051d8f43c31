// Chooses the family and the lanes of a pass, from a small model of what each would cost.
#pragma once

#include "cpu/convolution.h"
#include "cpu/job.h"

namespace tileconv::cpu {

struct Choice {
  Family family = Family::direct;
  Lanes lanes = Lanes::channels;
  double cycles = 0;
};

// If the operands are `non_finite`, only a driver that never spreads a NaN or an infinity is
// chosen.
Choice choose(const Job& job, Pass pass, const Options& options, bool winograd_allowed,
              bool non_finite);

const Driver& driver_for(Family family, Pass pass);

// For `explain`: the choice, and what the other families would have cost.
std::string reason_for(const Choice& choice, const Job& job, Pass pass, bool winograd_allowed);

}  // namespace tileconv::cpu
