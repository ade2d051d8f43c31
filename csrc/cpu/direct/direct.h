// The direct method, which multiplies every term as it stands. With vectors across groups, the
// planner calls it the depthwise family.
#pragma once

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

extern const Implementation kDirectCorrelate, kDirectReduce, kPointwiseSweep;
extern const Implementation kUnfolded, kWidePointwise;

// The parts of their estimates. `reduces` is for a weight gradient.
Cost direct_products(const Job& job, bool reduces);
Cost direct_staging(const Job& job);
std::optional<Estimate> estimate_direct(const Job& job);

}  // namespace tileconv::cpu
