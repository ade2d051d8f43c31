// The direct method on the CPU's bfloat16 units. Its tiles stay in bfloat16, and only the sums are
// float32. kernels/pairs.h has the contract of its products.
#pragma once

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

extern const Implementation kPairCorrelate, kPairReduce;

std::optional<Estimate> estimate_pairs(const Job& job);

// A correlation stages the input's channels in blocks of this many, and a step takes one.
Index block_width(Index channels);
// Whether each position of the input lies one stride after the last, with whole blocks of channels.
bool reads_in_place(const Job& job);

// A weight gradient multiplies about this many rows at once, over this many positions. They stay
// in L1.
inline constexpr Index kUnfoldedRows = 32, kSummedPositions = 512;
inline constexpr Index kMostSummedOutputs = 256;  // Of a share.

}  // namespace tileconv::cpu
