// Counter-based random numbers: each is a pure function of a key and a counter, so any position of
// a stream can be reached at once. Checkpoints rely on every bit that this file produces.
#pragma once

#include <cstdint>

#include "core/index.h"

namespace tileconv::sampler {

using Bits = std::uint64_t;
using WideBits = unsigned __int128;

// 2^64 divided by the golden ratio. Its multiples spread more evenly than any other number's.
constexpr Bits kGoldenStep = 0x9E3779B97F4A7C15;

// The output function of SplitMix64: a bijection in which each input bit reaches every output bit.
constexpr Bits scramble(Bits x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

class Random {
 public:
  explicit constexpr Random(Bits seed) : key_(scramble(seed + kGoldenStep)) {}

  // An independent generator for each `name`. Don't draw from a generator that is also split.
  constexpr Random split(Bits name) const { return Random(bits(name)); }

  // The key enters twice. With once, all keys would give shifted copies of one sequence.
  constexpr Bits bits(Bits counter) const {
    return scramble(scramble(counter * kGoldenStep + key_) ^ key_);
  }

  // Uniform in [0, bound), with a bias under bound / 2^64.
  constexpr Index below(Index bound, Bits counter) const {
    return static_cast<Index>((WideBits{bits(counter)} * static_cast<Bits>(bound)) >> 64);
  }

  // Uniform strictly between 0 and 1.
  constexpr double fraction(Bits counter) const {
    return (static_cast<double>(bits(counter) >> 12) + 0.5) * 0x1p-52;
  }

 private:
  Bits key_;
};

}  // namespace tileconv::sampler
