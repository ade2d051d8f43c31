// The contract of the stencil kernels. Plain data, as in kernels.h.
//
// A ribbon is a few vectors of outputs along one axis, which stay in registers: along the width if
// vectors run across groups, and along the height if they run across positions. Its taps come in
// runs, whose tap k reads input r + k for output r. So each input is loaded once for all of a run.
// For each block, ribbon and row, and each run:
//
//   correlate:  out[r] = bias + sum of in[r + k] * weights[k]
//   reduce:     weights[k] += sum of in[r + k] * out[r],  and  bias += sum of out[r]
//
// Nothing in the padding is read, so tensors need no padded copy. The order of a correlation's sums
// depends on the runs, and on whether it walks. Across positions, its weights and biases are single
// elements.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

// Runs have any number of taps up to this, and odd ones up to StencilKernels::longest_run.
inline constexpr int kLongestPlainRun = 7;

// A stencil across groups may walk, if it has at most this many runs, and each has this many taps.
// Its ribbons may then be longer, and its sums have another order.
inline constexpr int kWalkedTaps = 3;

struct TapRun {
  Index in, weights;
  std::uint32_t inside;  // A bit for each of its inputs: set, unless it is padding or unused.
  std::uint8_t taps;
  std::uint8_t tap_row;  // Its taps along the other two axes, as a number.
  std::uint8_t column;   // Across positions: the row's column that its first lane reads.
};

struct StencilRow {
  Index in, out;
  std::uint64_t tap_rows, columns;  // A bit for each that isn't padding.
  Index lanes;                      // Across positions: those of `out`.
};

// A block is a vector of groups, or one group. Each operand begins with the first.
struct StencilOperand {
  void* data;
  Index block_stride;
  Index step;  // From one r, or k, to the next.
};

struct Stencil {
  StencilOperand in, weights, out, bias;
  bool across_positions, walks;
  Index groups;
  Index outputs;  // Of a ribbon.
  Index ribbons;  // Each begins where the one before it ends.
  const TapRun *runs, *runs_end;
  const StencilRow *rows, *rows_end;
  Traffic traffic;
  Index ribbon_fmas;  // What a ribbon counts for the prefetch.
  void* moments;      // Optional, for a correlation across groups. As Product's, for each block.
};

// A float32 depthwise layer without dilation, on a tile whose positions are as wide as the register
// tile. The tile has the padding's columns, and those that a last ribbon of kPaddedRibbon outputs
// reads, but not the padding's rows. The weights are as wide, and have a row for each tap.
struct PaddedStencil {
  const float* in;
  Index in_row_stride, input_rows;
  Index first_input_row, rows_between;  // Where the first window begins, and the next.
  const float* weights;
  Index kernel_rows;
  float* out;
  Index out_stride;  // From one position to the next, also across rows.
  Index rows, columns, groups;
  Finish finish;  // Without a residual.
};
inline constexpr int kPaddedRibbon = 8;

struct StencilKernels {
  Index longest_ribbon, longest_run;
  Index longest_walk;  // 0 where ribbons are long enough without.
  bool masks_lanes;    // If not, spare groups are touched too, and positions are slow.
  void (*correlate)(const Stencil&);
  void (*reduce)(const Stencil&);
  void (*padded[3][2])(const PaddedStencil&);  // By the kernel's width, 3, 5 or 7, and the stride.
};

}  // namespace tileconv::cpu
