// Winograd's method, which multiplies transforms of small squares, and so needs fewer products.
#pragma once

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

extern const Implementation kWinogradCorrelate, kWinogradReduce;

std::optional<Estimate> estimate_winograd(const Job& job);

// For each square of vectors.
inline constexpr Rate kInputTransform{"input_transform", 460};
inline constexpr Rate kOutputTransform{"output_transform", 300};
inline constexpr Rate kWeightTransform{"weight_transform", 295};

}  // namespace tileconv::cpu
