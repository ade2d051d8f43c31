// The weight gradient before its merge.
//
// The positions are cut into splits, whose number depends on the shape alone. One thread writes
// each sum of each split, so there are no atomics, and the bits don't depend on block scheduling.
// A split has a row for each output channel: [tap][input channel], and then the bias gradient.
// Splits that don't all fit the scratch are made in rounds, and never made longer.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "cuda/elements.h"

namespace tileconv::cuda {

// Blocks that keep a large GPU busy: four for each of an H100's 132 multiprocessors. It is a
// constant, and not the device's count, so that the bits are the same on a smaller GPU.
inline constexpr Index kBusyBlocks = 528;

struct PartialSums {
  void* data = nullptr;  // Of the problem's Sum type.
  Index splits = 1;
  Index first_split = 0;  // Whose place `data` is.
  Index tap_pitch = 0;
  Index bias_column = 0;
  Index row_pitch = 0;
  Index split_pitch = 0;
  Index pieces_per_split = 0;
  Index split_bytes = 0;

  // A round after the first needs one place for the total so far, and one to work in.
  Index places(Index most_bytes) const {
    return std::min(splits, std::max<Index>(2, most_bytes / split_bytes));
  }
  Index bytes(Index most_bytes) const { return places(most_bytes) * split_bytes; }
};

// Of a single split.
inline PartialSums lay_out_partial_sums(const Problem& problem, Index tap_pitch) {
  constexpr Index kSumsPerSector = 8;
  PartialSums sums{.tap_pitch = tap_pitch, .bias_column = problem.taps() * tap_pitch};
  sums.row_pitch = round_up(sums.bias_column + 1, kSumsPerSector);
  sums.split_pitch = problem.groups * problem.out_channels * sums.row_pitch;
  sums.split_bytes = std::max<Index>(1, sums.split_pitch * sum_bytes(problem.dtype));
  return sums;
}

// The family walks the positions in `pieces` equal pieces, and has `blocks` blocks for one split.
inline PartialSums plan_partial_sums(const Problem& problem, Index tap_pitch, Index pieces,
                                     Index blocks) {
  // Rounding error grows with the length of a running sum: in proportion, in tensor cores that
  // truncate.
  constexpr Index kMaxPositions = 8192;
  // With fewer, writing and merging the sums costs more than making them.
  constexpr Index kMinPositions = 256;

  PartialSums sums = lay_out_partial_sums(problem, tap_pitch);
  const Index positions = problem.batch * volume(problem.extents(&Axis::output));
  const Index for_speed =
      std::min(kBusyBlocks / std::max<Index>(1, blocks), positions / kMinPositions);
  const Index splits = std::max({Index{1}, for_speed, ceil_div(positions, kMaxPositions)});
  sums.pieces_per_split = std::max<Index>(1, ceil_div(pieces, splits));
  sums.splits = std::max<Index>(1, ceil_div(pieces, sums.pieces_per_split));
  return sums;
}

}  // namespace tileconv::cuda
