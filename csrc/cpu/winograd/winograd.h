// Winograd's method, which multiplies transforms of small squares, and so needs fewer products.
#pragma once

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

extern const Implementation kWinogradCorrelate, kWinogradReduce;

std::optional<Estimate> estimate_winograd(const Job& job);

}  // namespace tileconv::cpu
