// Input gradients that one correlation would do badly are cut into pieces, in one of three ways.
//
// - Segments of the input, each with just the taps that reach it. A correlation multiplies every
//   tap at every position, and if the output is much shorter than the kernel, nearly all of that is
//   padding.
// - Runs of the width's phases, which become channels: for a thin layer with a long stride, where
//   folding.h can't take all phases at once.
// - Single phases, where a stride has more of them than a tile can hold.
#pragma once

#include <vector>

#include "core/lowering.h"
#include "cpu/folding.h"
#include "cpu/split.h"

namespace tileconv::cpu {

struct Piece {
  Problem problem;
  Pass pass;  // A forward pass reads the original y as its x.
  Index weight_offset, result_offset;
  ChannelMap channels;
};

// One piece means that there is no need to cut.
class Pieces {
 public:
  explicit Pieces(const Problem& problem);
  Index count() const;
  Piece operator[](Index piece) const;

 private:
  Index segments(int a) const { return ceil_div(whole_.problem.axes[a].input, lengths_[a]); }
  Piece segment(Index piece) const;
  Piece run_of_phases(Index piece) const;

  const Folded whole_;
  Extents lengths_{};
  std::vector<Range> runs_;
  bool by_phase_ = false;
};

}  // namespace tileconv::cpu
