// A keyed random permutation of [0, size) that is evaluated one element at a time, and never
// listed.
#pragma once

#include <bit>

#include "sampler/random.h"

namespace tileconv::sampler {

class Permutation {
 public:
  Permutation(Index size, Random random) : size_(size), random_(random) {}

  Index operator()(Index element) const {
    if (size_ <= kLargestSwapped) return follow_swaps(element);
    // The network permutes the next power of two. Repeating it until the result is in range
    // permutes the range, and takes under two turns on average.
    auto result = static_cast<Bits>(element);
    do {
      result = feistel(result);
    } while (result >= static_cast<Bits>(size_));
    return static_cast<Index>(result);
  }

 private:
  // A Feistel network on under six bits is measurably uneven, and this few swaps cost no more.
  static constexpr Index kLargestSwapped = 32;
  // Four rounds suffice on wide halves. Halves of three bits need about twice as many.
  static constexpr Bits kRounds = 8;

  // Where a Fisher-Yates shuffle leaves the element.
  Index follow_swaps(Index element) const {
    for (Index last = element; last < size_; ++last) {
      const Index other = random_.below(last + 1, last);
      if (element == last) {
        element = other;
      } else if (element == other) {
        element = last;
      }
    }
    return element;
  }

  Bits feistel(Bits value) const {
    const auto width = static_cast<int>(std::bit_width(static_cast<Bits>(size_ - 1)));
    const int low_width = width / 2;
    const Bits low_mask = (Bits{1} << low_width) - 1;
    const Bits high_mask = (Bits{1} << (width - low_width)) - 1;
    Bits low = value & low_mask;
    Bits high = value >> low_width;
    for (Bits round = 0; round < kRounds; round += 2) {
      high = (high + random_.bits(low * kRounds + round)) & high_mask;
      low = (low + random_.bits(high * kRounds + round + 1)) & low_mask;
    }
    return high << low_width | low;
  }

  Index size_;
  Random random_;
};

}  // namespace tileconv::sampler
