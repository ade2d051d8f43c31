// The micro-kernels of both units. pairs.h has their contract.
//
// The rows are the outer loop. So their part of a stays in L1, b streams from L2 in order, and c is
// written in order. Each register tile leaves its sums in a buffer, from which they are finished.
#pragma once

#include "cpu/kernels/pairs.h"
#include "cpu/kernels/simd/units/moves.h"

namespace tileconv::cpu::TILECONV_TARGET {

inline constexpr Index kDotRows = 6, kDotColumns = 4 * kSumLanes, kDotTermsInFma = 2;
inline constexpr Index kAmxBand = 16, kAmxColumns = 2 * kSumLanes, kAmxTermsInFma = 16;

// Of c: the sums of one register tile.
struct Block {
  const Line* rows;
  Index row_count, column, width;
};

// Takes some rows of a block to c. Their sums lie kPitch apart.
template <Index kPitch>
TILECONV_INLINE void finish(const PairProduct& product, const Block block, Index first, Index end,
                            const float* sums) {
  const auto for_each_row = [&](Index column, auto take) __attribute__((always_inline)) {
    for (Index r = first; r < end; ++r) {
      if (block.rows[r].out != kDropped) take(block.rows[r].out, sums + r * kPitch + column);
    }
  };
  if (product.vector_stride != 0) {
    const bool adds = product.start == Start::previous;
    for (Index j = 0; j < block.width; j += kSumLanes) {
      float* const c =
          static_cast<float*>(product.c) + (block.column + j) / kSumLanes * product.vector_stride;
      for_each_row(j, [&](Index out, const float* row) {
        store(c + out, adds ? load(c + out) + load(row) : load(row));
      });
    }
    return;
  }
  for (Index j = 0; j < smaller(block.width, kPitch); j += kPanelWidth) {
    Floats low{}, high{};
    if (product.start == Start::column_bias) {
      const float* const bias = static_cast<const float*>(product.bias) + block.column + j;
      low = load(bias);
      high = load(bias + kSumLanes);
    }
    Short* const c = static_cast<Short*>(product.c) + block.column + j;
    for_each_row(j, [&](Index out, const float* row) {
      write_up_to(c + out, vcvtne2ps2bf16(load(row + kSumLanes) + high, load(row) + low),
                  block.width - j);
    });
  }
}

TILECONV_INLINE const Short* panel_of(const PairProduct& product, const Block& block) {
  return static_cast<const Short*>(product.b) + block.column / kPanelWidth * product.panel_stride;
}

// AVX512-BF16. A block with fewer rows takes its last one several times.
template <int kRows, int kVectors>
void multiply_vectors(const PairProduct& product, const Block& block, float* buffer) {
  const Short* a[kRows];
  Floats sums[kRows][kVectors];
  TILECONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Line& row = block.rows[smaller(r, block.row_count - 1)];
    a[r] = pinned(static_cast<const Short*>(product.a) + row.in);
    TILECONV_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[r][j] = Floats{};
  }
  const Short* const panel = panel_of(product, block);
  const Index depth = product.depth, panel_stride = product.panel_stride;
  for (const Step* step = product.steps; step != product.steps + product.step_count; ++step) {
    prefetch_ahead(product.prefetch, kRows * kVectors * depth / kDotTermsInFma);
    const Short* b = panel + step->b;
    Index k = step->a;
    const Index end = k + depth;
    do {
      Words held[kVectors];
      TILECONV_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        held[j] = loaded_once<kRows>(read<Words>(b + j / 2 * panel_stride + j % 2 * kShorts));
      }
      TILECONV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words pair = loaded_once<kVectors>(splat(read<std::uint32_t>(a[r] + k)));
        TILECONV_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[r][j] = vdpbf16ps(sums[r][j], held[j], pair);
      }
      b += 2 * kPanelWidth;
    } while ((k += 2) != end);
  }
  TILECONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TILECONV_UNROLL
    for (int j = 0; j < kVectors; ++j) store(buffer + r * kDotColumns + j * kSumLanes, sums[r][j]);
  }
}

inline void multiply_by_dot_products(const PairProduct& product) {
  constexpr int kFewRows = 4;
  static constexpr void (*kKernels[][4])(const PairProduct&, const Block&, float*) = {
      {multiply_vectors<kFewRows, 1>, multiply_vectors<kFewRows, 2>, multiply_vectors<kFewRows, 3>,
       multiply_vectors<kFewRows, 4>},
      {multiply_vectors<kDotRows, 1>, multiply_vectors<kDotRows, 2>, multiply_vectors<kDotRows, 3>,
       multiply_vectors<kDotRows, 4>}};
  alignas(kCacheLine) float sums[kDotRows * kDotColumns] = {};
  for (Index row = 0, count = 0; row < product.row_count; row += count) {
    const Index left = product.row_count - row;
    count = smaller(left, left > kDotRows && left <= 2 * kFewRows ? kFewRows : kDotRows);
    for (Index column = 0; column < product.columns; column += kDotColumns) {
      const Block block{product.rows + row, count, column,
                        smaller(product.columns - column, kDotColumns)};
      kKernels[count > kFewRows ? 1 : 0][(block.width - 1) / kSumLanes](product, block, sums);
      finish<kDotColumns>(product, block, 0, count, sums);
    }
  }
}

// AMX's registers: two bands of a, two vectors of b, and the sums of each band and vector.
enum TileName : std::uint8_t {
  kUpperLeft,
  kUpperRight,
  kLowerLeft,
  kLowerRight,
  kUpper,
  kLower,
  kLeft,
  kRight
};

TILECONV_INLINE void shape_tiles(Index rows, Index depth) {
  TileShapes shapes{.palette = 1};
  const auto shape = [&shapes](int tile, Index height, Index bytes) {
    shapes.rows[tile] = static_cast<std::uint8_t>(height);
    shapes.row_bytes[tile] = static_cast<std::uint16_t>(height > 0 ? bytes : 0);
  };
  const Index heights[] = {smaller(rows, kAmxBand), rows - smaller(rows, kAmxBand)};
  for (int i = 0; i < 2; ++i) {
    shape(kUpperLeft + i, heights[0], kVectorBytes);
    shape(kLowerLeft + i, heights[1], kVectorBytes);
    shape(kUpper + i, heights[i], depth * Index{sizeof(Short)});
    shape(kLeft + i, depth / 2, kVectorBytes);
  }
  ldtilecfg(shapes);
}

// The buffer holds the sums of the `waiting` block. Those are finished a few rows after each step,
// so that the vector units work beside AMX.
template <bool kHasLower, bool kHasRight>
void multiply_tiles(const PairProduct& product, const Block& block, const Block& waiting,
                    Index rows_in_step, float* buffer) {
  const Short* const upper = static_cast<const Short*>(product.a) + block.rows[0].in;
  const Short* const lower =
      static_cast<const Short*>(product.a) + block.rows[kHasLower ? kAmxBand : 0].in;
  const Short* const panel = panel_of(product, block);
  const Index a_bytes = product.row_stride * Index{sizeof(Short)};
  constexpr Index kPanelBytes = 2 * kVectorBytes, kBufferBytes = kAmxColumns * sizeof(float);
  constexpr Index kStepFmas =
      (kHasLower ? 2 : 1) * (kHasRight ? 2 : 1) * kAmxBand * kMostDepth / kAmxTermsInFma;
  tilezero<kUpperLeft>();
  if constexpr (kHasRight) tilezero<kUpperRight>();
  if constexpr (kHasLower) tilezero<kLowerLeft>();
  if constexpr (kHasLower && kHasRight) tilezero<kLowerRight>();
  Index finished = 0;
  for (Index s = 0; s < product.step_count; ++s) {
    const Step step = product.steps[s];
    tileloadd<kUpper>(upper + step.a, a_bytes);
    tileloadd<kLeft>(panel + step.b, kPanelBytes);
    tdpbf16ps<kUpperLeft, kUpper, kLeft>();
    if constexpr (kHasRight) {
      tileloadd<kRight>(panel + step.b + kShorts, kPanelBytes);
      tdpbf16ps<kUpperRight, kUpper, kRight>();
    }
    if constexpr (kHasLower) {
      tileloadd<kLower>(lower + step.a, a_bytes);
      tdpbf16ps<kLowerLeft, kLower, kLeft>();
      if constexpr (kHasRight) tdpbf16ps<kLowerRight, kLower, kRight>();
    }
    prefetch_ahead(product.prefetch, kStepFmas);
    if (finished >= waiting.row_count) continue;
    const Index end = smaller(finished + rows_in_step, waiting.row_count);
    finish<kAmxColumns>(product, waiting, finished, end, buffer);
    finished = end;
  }
  if (product.step_count == 0) finish<kAmxColumns>(product, waiting, 0, waiting.row_count, buffer);
  float* const lower_sums = buffer + kAmxBand * kAmxColumns;
  tilestored<kUpperLeft>(buffer, kBufferBytes);
  if constexpr (kHasRight) tilestored<kUpperRight>(buffer + kSumLanes, kBufferBytes);
  if constexpr (kHasLower) tilestored<kLowerLeft>(lower_sums, kBufferBytes);
  if constexpr (kHasLower && kHasRight) {
    tilestored<kLowerRight>(lower_sums + kSumLanes, kBufferBytes);
  }
}

// No state outlives the call, since other libraries shape the same tiles.
inline void multiply_by_amx(const PairProduct& product) {
  static constexpr decltype(&multiply_tiles<true, true>) kKernels[2][2] = {
      {multiply_tiles<false, false>, multiply_tiles<false, true>},
      {multiply_tiles<true, false>, multiply_tiles<true, true>}};
  constexpr Index kRows = 2 * kAmxBand;
  constexpr Index kMostTurns = 8;  // Each turn of finishing has a cost of its own.
  const Index rows_in_step =
      product.step_count > 0 ? (kRows - 1) / smaller(product.step_count, kMostTurns) + 1 : 0;
  alignas(kCacheLine) float sums[kRows * kAmxColumns] = {};
  Block waiting{};
  for (Index row = 0; row < product.row_count; row += kRows) {
    const Index count = smaller(product.row_count - row, kRows);
    if (row == 0 || count < kRows) shape_tiles(count, product.depth);
    for (Index column = 0; column < product.columns; column += kAmxColumns) {
      const Block block{product.rows + row, count, column,
                        smaller(product.columns - column, kAmxColumns)};
      kKernels[count > kAmxBand ? 1 : 0][block.width > kSumLanes ? 1 : 0](product, block, waiting,
                                                                          rows_in_step, sums);
      waiting = block;
    }
  }
  tilerelease();
  finish<kAmxColumns>(product, waiting, 0, waiting.row_count, sums);
}

}  // namespace tileconv::cpu::TILECONV_TARGET
