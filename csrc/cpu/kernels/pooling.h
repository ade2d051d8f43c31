// The contract of the pooling kernels. Plain data, as in kernels.h.
//
// A pool and its gradient both gather: each position of the result combines a window of the source,
// in a fixed order. For a pool the source is the input, and for its gradient the source is the
// output's gradient. Nothing is scattered, so no cut of the result changes a bit.
//
// Vectors run across channels, which lie side by side. Offsets count elements. A tap is the number
// of an input within its output's window, the width fastest.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

// What may be read beyond the last tap.
inline constexpr Index kSpareTapBytes = 64;

// The source positions first + i * step along one axis, whose taps are tap + i * tap_step.
struct Window {
  Index first, count, tap;
};

// One of the rows of the source that a row of the result reads.
struct SourceRow {
  Index source, taps;  // Offsets. The second is for the gradient of a maximum.
  Index tap;           // What the other two axes add to each tap.
  double share;        // For the gradient of an average: the other axes' factor.
};

// A row of the result. `taps` and `factors` go with the outputs, be those the result or the source.
struct PoolRow {
  const void* source;
  void* result;
  void* taps;  // That of each maximum. A pool may leave it null.
  Index channels;
  Index source_stride, result_stride;  // Between positions. That of `taps` is `channels`.
  const Window* windows;
  Index positions, step, tap_step;
  const SourceRow *rows, *rows_end;
  // An average divides by divisor * factors[output]. Its gradient takes share * factors[output].
  double divisor;
  const double* factors;
};

// A matrix as it is stored. Short runs are added in the compute type, and their totals in float64.
struct Summands {
  const void* first;
  Index rows, columns, row_stride;
};

struct PoolKernels {
  using Gather = void (*)(const PoolRow&);
  // The first of equal values is the maximum, and the last NaN. For taps of one byte, and of four.
  Gather maximum[2], maximum_gradient[2];
  Gather average, average_gradient;
  // By the DType of the summands. The order of each sum depends on its length alone.
  void (*sum_each_row[4])(const Summands&, double* sums);
  void (*sum_each_column[4])(const Summands&, double* sums);
};

}  // namespace tileconv::cpu
