// The leaf kernels: all the code that is compiled once for each instruction set.
//
// All the rest is compiled once, takes the vector width as run-time data and
// reaches the hardware through a Kernels table. This header holds plain data only: an inline
// function here would be compiled for AVX-512 too, and the linker might keep that copy for
// everyone.
//
// "Elements" have the compute type (float64 for float64, else float32), and offsets count them.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/base/cache.h"

namespace tileconv::cpu {

// The micro-kernel's contract. For each row r, column j and lane l:
//
//   c[r.out + j.out + l] = (sum over steps s of  a[r.in + s.a] * b[j.in + s.b + l]) + start
//
// Tables of offsets carry all geometry, so one loop serves every rank, stride, dilation and pass.
// The order of each sum depends on the steps and `step_run` alone: splitting rows or columns
// changes no bit.
struct Line {  // A row or a column.
  Index in, out;
};
struct Step {
  Index a, b;
};

enum class Start : std::uint8_t {
  zero,
  previous,     // What c holds.
  column_bias,  // The vector at bias[j * bias_stride].
  row_bias,     // The element at bias[r * bias_stride].
};

// A product may skip the terms in which a is zero, unless they would be NaN. It then takes no
// row_bias, and reads a in whole vectors.
enum class Zeros : std::uint8_t {
  multiplied,
  along_steps,  // The steps come in runs of neighbours in a, a vector long.
  along_rows,  // The rows do. A row's order then depends on the zeros of the other in its pair too.
};
inline constexpr Index kSparseSteps = 64;  // The most that it sums before it adds to c.

// Runs of `bytes` that lie `stride` apart. The one in hand goes on from the line `next` to `end`.
struct ByteRuns {
  std::uintptr_t next, end;
  Index bytes, stride, count;
};
// Runs to request along the way: `rate` cache lines in each kPrefetchPeriod vector FMAs.
struct Prefetch {
  ByteRuns* next = nullptr;
  ByteRuns* end = nullptr;
  Index rate = 0;
};
inline constexpr Index kPrefetchPeriod = 4096;
inline constexpr Index kFmasOfCopy = 8;  // What copying a vector counts for.

// How a kernel deals with memory. It changes no result.
struct Traffic {
  Prefetch* prefetch = nullptr;
  bool streams = false;  // Whole cache lines of the result are written past the caches.
};

struct Product {
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  const Line* rows = nullptr;
  Index row_count = 0;
  const Line* columns = nullptr;
  Index column_count = 0;
  const Step* steps = nullptr;
  Index step_count = 0;
  bool a_has_lanes = false;  // Read a[... + l] in lane l, as b is read, instead of broadcasting.
  // With such lanes: the rows, and the steps, come in runs this long that advance one vector in a.
  Index row_run = 1, step_run = 1;
  Start start = Start::zero;
  const void* bias = nullptr;
  Index bias_stride = 0;
  Prefetch* prefetch = nullptr;
  bool streams = false;  // See Traffic.
  // Optional, unless a has lanes. Each column has two vectors here, to which the sum of its results
  // and that of their squares are added. The order depends on the numbers of rows and columns.
  void* moments = nullptr;
  Zeros zeros = Zeros::multiplied;
};

// For each row k of the weights and p of the inputs, both of them contiguous:
//
//   sums[p * sum_stride + k] += sum over i below length of  weights[k][i] * inputs[p][i]
//
// The order of each sum depends on the length alone.
struct DotProducts {
  const void* weights;  // As they are stored.
  Index weight_rows, weight_stride;
  const void* inputs;
  Index input_rows, input_stride;
  Index length;
  void* sums;
  Index sum_stride;
  Prefetch* prefetch;
};

// What a kernel does to its sums before it stores them: it adds the bias, which has a vector for
// each column, and the residual, which lies as the result does. Then it clamps them. A NaN stays.
struct Bounds {
  float low, high;
};
struct Finish {
  const void* bias = nullptr;
  const void* residual = nullptr;  // Optional.
  bool clamps = false;
  Bounds bounds{};
};

// A product whose steps come in runs with constant strides, and whose columns are neighbours:
//
//   c[r.out + l] = (sum over runs u and i < u.count of
//                   a[r.in + u.a + i * a_step] * b[u.b + i * b_step + l]) + start
//
// for each l in `columns` vectors. The order of each sum depends on the runs alone.
struct StepRun {
  Index a, b, count;
};
struct PanelProduct {
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  const Line* rows = nullptr;
  Index row_count = 0;
  Index columns = 0;
  const StepRun* runs = nullptr;
  Index run_count = 0;
  Index a_step = 1, b_step = 1;
  Start start = Start::zero;  // Or `previous`.
  const Finish* finish = nullptr;
  // What the following product reads, to request on the way: first its b, then its a.
  const void* next_b = nullptr;
  const void* next_a = nullptr;
  Index next_a_elements = 0;
  Prefetch* prefetch = nullptr;
};

// A strided copy that converts on the way. The outermost axis comes first.
struct CopyAxis {
  Index size = 1, from = 0, to = 0;
};
inline constexpr int kCopyAxes = 4;
using CopyKernel = void (*)(const void* from, void* to, const CopyAxis* axes, Traffic traffic);

struct CopyKernels {
  CopyKernel rows;        // The last axis is contiguous on both sides.
  CopyKernel transposed;  // The last axis is contiguous in `from`, the one before it in `to`.
  CopyKernel scattered;   // Any strides.
};

// Winograd tiles have this many points a side, whatever their kernel.
inline constexpr int kSide = 6;
inline constexpr int kPoints = kSide * kSide;

// A batch of Winograd transforms, between squares of vectors and their kPoints values.
struct TransformSide {
  void* data;
  Index item_stride, block_stride;
};
struct Transform {
  Index items, blocks;
  TransformSide squares;
  Index row_stride, column_stride;  // Within a square.
  TransformSide points;
  Index point_stride;
  Start start = Start::zero;  // Of the squares that `contract` writes.
  TransformSide bias{};
  // For squares in a tensor: the rows and columns that lie inside it. The others are read as zeros,
  // and not written. The columns count from the first square's, and each block is `advance` on.
  Index row_begin = 0, row_end = kSide, column_begin = 0, column_end = kSide, advance = 0;
  bool streams = false;  // Of `contract`, unless it adds. See Traffic.
};

struct TransformKernels {
  void (*expand)(const Transform&);
  bool (*contract)(const Transform&);  // The adjoint. False if a result is NaN or infinite.
};

struct StencilKernels;  // See stencil.h.
struct PoolKernels;     // See pooling.h.

struct Kernels {
  DType dtype;  // The compute type.
  Index lanes;
  Index tile_rows, tile_columns;  // The register tile for large products.
  // What a product takes at once that skips zeros along its steps, or its rows. 0 if none may.
  Index sparse_columns, paired_columns;
  void (*multiply)(const Product&);
  void (*dot_products[4])(const DotProducts&);  // By the DType of the weights.
  // Adds `count` rows of vectors, `stride` apart, to one row.
  void (*add_rows)(const void* rows, Index count, Index stride, void* to, Index vectors);
  // Adds the vectors of a box with four axes to one vector.
  void (*add_box)(const void* first, const Index* size, const Index* stride, void* to);
  // Adds the lanes of each vector to one element.
  void (*add_lanes)(const void* vectors, void* to, Index count);
  bool (*all_finite)(const void* vectors, Index count);
  void (*zero)(void* to, const CopyAxis* axes);  // The last axis is contiguous.
  CopyKernels load[4];                           // To elements, by the DType of `from`.
  CopyKernels store[4];                          // From elements, by the DType of `to`.
  void (*multiply_panels)(const PanelProduct&);
  // For each of `count` positions, a vector apart: sets `bit` in its mark if it equals the position
  // `distance` elements on, in all `blocks`. With a distance of 0, if it is zero in all.
  void (*mark_equal)(const void* first, Index count, Index distance, Index blocks,
                     Index block_stride, std::uint8_t* marks, std::uint8_t bit);
  void (*expand_input)(const Transform&);
  TransformKernels output_transforms[kSide];  // By the side of the square, from 2 up.
  TransformKernels weight_transforms[kSide];
  const StencilKernels* stencils;
  const PoolKernels* pools;
  double (*spin_fma)(Index rounds);  // Does nothing but multiply and add. Returns the FLOP count.
};

struct InstructionSet {
  Kernels float32, float64;
};

}  // namespace tileconv::cpu
