// How a Winograd correlation is cut, and which of its two transforms is shared: see correlate.cpp.
#pragma once

#include "cpu/winograd/squares.h"

namespace tileconv::cpu {

// With shared weights, a round wants these for each weight, which comes from beyond L2.
inline constexpr Index kLeastRoundRows = 32;

struct WinogradSizes {
  Index oc_block, ic_block;
  bool shares_input;
  Index rows, squares;  // Of a round, and of a box.
  Index wanted_boxes;
};

WinogradSizes choose_sizes(const Job& job, const Squares& shape);

}  // namespace tileconv::cpu
