// A stride along an axis can become channels: each phase of x is then a channel of its own, with
// the taps that reach it. The tensors stay where they are, and only their description changes.
//
// A layer on patches then is a plain matrix product, and a thin layer's input gradient has enough
// channels to fill a register tile.
#pragma once

#include <cstddef>
#include <vector>

#include "core/problem.h"
#include "cpu/address.h"

namespace tileconv::cpu {

// Phases of fewer channels can't fill a register tile.
inline constexpr Index kThinChannels = 8;

// Which of x's channels a rewritten problem has: channel i is first + i / repeats % count.
struct ChannelMap {
  Index first = 0, count = 1, repeats = 1;
};

struct Folded {
  Problem problem;
  ChannelMap channels;
};

// The same pass, with channels for phases where the strides allow it and it pays.
Folded folded(const Problem& problem, Pass pass);

// Whether all channels of a position, and of a tap, come right before those of the next one.
bool interleaves_channels(const Problem& problem, int a);

// A transposed convolution's bias, for these many channels of a rewritten problem.
std::vector<std::byte> mapped_bias(Address bias, const ChannelMap& map, Index channels);

}  // namespace tileconv::cpu
