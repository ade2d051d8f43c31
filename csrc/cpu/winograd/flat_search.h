// Looks for inputs on which Winograd's rounding noise would matter: it turns exact zeros into tiny
// numbers and breaks ties, which changes what ReLU, max-pooling and `== 0` do. On other inputs, the
// search reads a few channels at a few positions.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/driver/job.h"

namespace tileconv::cpu {

// From an output to half of its neighbours: those that follow it in its plane, and in the next one.
inline constexpr std::array<Coordinates, 5> kNeighbours = {
    {{0, 0, 0, 1}, {0, 0, 1, -1}, {0, 0, 1, 0}, {0, 0, 1, 1}, {0, 1, 0, 0}}};

// A window is flat if it is all zeros, or equals a neighbouring output's. Once all of the input is
// searched, every window of zeros that meets the input has a marked row, and so does the first of
// every two equal ones.
class FlatRows {
 public:
  explicit FlatRows(const Job& job);

  // Several threads may search at once.
  void search(const View& input, Range groups, const Box& positions);

  // Whether a few rows, spread over the input, suggest that much of it is flat.
  bool look_common(const View& input) const;

  bool any() const { return any_; }
  bool marked(Index group, const Coordinates& position) const {
    return rows_[index_of(group, position)];
  }

 private:
  template <class Bits>
  class Search;

  // All positions of a flat window are zero, or equal the position one stride on. So it is enough
  // to try a lattice that meets every window: one position for each length of the kernel.
  struct Lattice {
    Coordinates strides{}, taps{}, dilations{};
    std::array<std::vector<Index>, kCoordinates> positions;
  };

  Index index_of(Index group, const Coordinates& at) const {
    return ((group * size_[0] + at[0]) * size_[1] + at[1]) * size_[2] + at[2];
  }

  const Coordinates size_;
  Lattice lattice_;
  std::vector<std::atomic<bool>> rows_;
  std::atomic<bool> any_{false};
};

// With this many, it is rare even after a ReLU that a pair of channels has no term.
inline constexpr Index kEnoughTerms = 32;

// Whether every tap of a weight gradient has enough positions where neither operand is all zeros.
// With few or none, weights that no term reaches would get noise instead of zeros.
bool reaches_every_tap(const Job& job, const Views& views);

}  // namespace tileconv::cpu
