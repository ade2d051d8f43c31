// A stride along an axis can become channels: each phase of x is then a channel of its own, with
// the taps that reach it. The tensors stay where they are, and only their description changes.
//
// A layer on patches then is a plain matrix product, and a thin layer's input gradient has enough
// channels to fill a register tile.
#pragma once

#include "cpu/plan/subproblem.h"

namespace tileconv::cpu {

// Phases of fewer channels can't fill a register tile.
inline constexpr Index kThinChannels = 8;

// The same pass, with channels for phases where the strides allow it and it pays.
Subproblem space_to_depth(const Subproblem& given);

// Whether all channels of a position, and of a tap, come right before those of the next one.
bool interleaves_channels(const Problem& problem, int a);

}  // namespace tileconv::cpu
