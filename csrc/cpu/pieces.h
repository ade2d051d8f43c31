// Input gradients that one correlation would do badly are rewritten, or cut into pieces.
//
// A correlation multiplies every tap at every position. If the output is much shorter than the
// kernel, as in a classifier's last layer or a generator's first, nearly all of that is padding.
#pragma once

#include <array>

#include "core/lowering.h"

namespace tileconv::cpu {

// The same input gradient, with one tap for each position along axes that have a single output.
// Without a bias, the phases of those axes, and of thin layers, become channels where strides
// allow.
Problem with_fewer_taps(Problem problem, bool has_bias);

struct Piece {
  Problem problem;
  Pass pass;  // A forward pass reads the original y as its x.
  Index weight_offset, result_offset;
};

// Either segments of the input, each with just the taps that reach it, or the phases of a stride
// that has more of them than a tile can hold. One piece means that there is no need to cut.
class Pieces {
 public:
  explicit Pieces(const Problem& problem);
  Index count() const;
  Piece operator[](Index piece) const;

 private:
  Index segments(int a) const { return ceil_div(problem_.axes[a].input, lengths_[a]); }

  const Problem& problem_;
  bool by_phase_;
  Extents lengths_{};
};

}  // namespace tileconv::cpu
