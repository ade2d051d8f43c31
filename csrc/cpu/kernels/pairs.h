// The leaf kernels of the bfloat16 units, AVX512-BF16 and AMX. Both multiply pairs of neighbouring
// terms, and add them to sums in float32. Like kernels.h, this header holds plain data only.
//
// Offsets count bfloat16 values, except in a result of float32.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

inline constexpr Index kSumLanes = 16;
inline constexpr Index kPanelWidth = 2 * kSumLanes;
inline constexpr Index kMostDepth = 32;
inline constexpr Index kDropped = INT64_MIN;

// For each row r and column j:
//
//   c(r, j) = (sum over steps s and k < depth of  a[r.in + s.a + k] * b(s.b, k, j)) + start
//
// b comes in panels of kPanelWidth columns, with the two terms of each pair side by side:
//
//   b(at, k, j) = b[j / 32 * panel_stride + at + k / 2 * 64 + j % 32 * 2 + k % 2]
//
// The order of each sum depends on the steps and the depth alone.
struct PairProduct {
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  // They come in the unit's bands, of which only the last may be short. The rows of a band lie
  // `row_stride` apart in a. One whose `out` is kDropped is read, but has no result.
  const Line* rows = nullptr;
  Index row_count = 0, row_stride = 0;
  Index columns = 0, panel_stride = 0;  // All of the last panel is read, of b and of the bias.
  const Step* steps = nullptr;
  Index step_count = 0;
  Index depth = 0;  // Even, and at most kMostDepth.
  // Without a vector stride, c(r, j) is the bfloat16 at r.out + j. With one, it is the float32 at
  // r.out + j / 16 * vector_stride + j % 16, and all of the last vector is written.
  Index vector_stride = 0;
  Start start = Start::zero;  // Or `column_bias` for bfloat16, and `previous` for float32.
  const void* bias = nullptr;
  Prefetch* prefetch = nullptr;
};

struct UnitKernels {
  const char* name;
  Index band;            // The rows that an instruction takes.
  Index columns;         // Of the register tile.
  Index least_depth;     // A shallower step takes as long.
  Index terms_in_fma;    // Of a vector of sums: what it adds, at best, in the time of one FMA.
  double slowdown;       // What the planner expects instead.
  Index tile_bytes;      // About a third of L2, on the CPUs that have the unit.
  const Kernels* moves;  // With just what tiles of bfloat16 take: `load`, `store` and `zero`.
  void (*multiply)(const PairProduct&);
  // Makes a part of a panel, in place, of an even number of terms with kPanelWidth values each.
  void (*interleave)(void* terms, Index count);
  decltype(Kernels::add_rows) add_rows;  // For vectors of kSumLanes.
};

}  // namespace tileconv::cpu
