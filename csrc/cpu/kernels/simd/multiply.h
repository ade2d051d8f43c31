// The micro-kernel, and the loops that cut a Product into register tiles. kernels.h has the
// contract.
#pragma once

#include <utility>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd/convert.h"
#include "cpu/kernels/simd/moments.h"

namespace tileconv::cpu::TILECONV_TARGET {

// Each row and column of a register tile keeps a pointer, and x86 has ten registers to spare.
#if defined(__aarch64__)
inline constexpr int kPointerRegisters = 11;
#else
inline constexpr int kPointerRegisters = 10;
#endif
inline constexpr int kMaxTileSide = kPointerRegisters - 1;

// Beside the sums, the shorter side stays in registers and the longer one passes through one.
constexpr bool tile_fits(Index rows, Index columns) {
  return rows + columns <= kPointerRegisters &&
         rows * columns + smaller(rows, columns) + 1 <= kVectorRegisters;
}

constexpr Index longest_side_beside(Index side) {
  Index other = kMaxTileSide;
  while (other > 0 && !tile_fits(side, other)) --other;
  return other;
}

// 6 x 2 vectors on AVX2, 6 x 4 on AVX-512 and 8 x 3 on NEON.
inline constexpr Index kTileColumns = kVectorRegisters == 16 ? 2 : (kVectorBytes == 16 ? 3 : 4);
inline constexpr Index kTileRows = longest_side_beside(kTileColumns);

// Up to this size, all of b stays about in L1 while the rows pass by, and c is written in order.
inline constexpr Index kResidentBytes = 512 * kVectorBytes;

// A burst of requests would stall the FMAs behind it, so they are made a few at a time.
inline constexpr Index kStepsBetweenPrefetches = 8;

TILECONV_INLINE bool has_work(const Prefetch* prefetch) {
  return prefetch != nullptr && prefetch->next != prefetch->end;
}

TILECONV_INLINE void prefetch_lines(Prefetch* prefetch, Index due) {
  ByteRuns* runs = prefetch->next;
  std::uintptr_t line = runs->next;
  for (; due > 0; --due) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a line may begin before its tensor.
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    line += kCacheLine;
    if (line < runs->end) continue;
    if (--runs->count > 0) {
      runs->end += runs->stride;
      line = (runs->end - runs->bytes) / kCacheLine * kCacheLine;
      continue;
    }
    prefetch->next = ++runs;
    if (runs == prefetch->end) return;
    line = runs->next;
  }
  runs->next = line;
}

TILECONV_INLINE Index lines_due(const Prefetch* prefetch, Index fmas) {
  return prefetch->rate * fmas / kPrefetchPeriod + 1;
}

// Requests the lines that are due in the next `fmas`.
TILECONV_INLINE void prefetch_ahead(Prefetch* prefetch, Index fmas) {
  if (has_work(prefetch)) prefetch_lines(prefetch, lines_due(prefetch, fmas));
}

// Takes `due` lines off the queue. A burst would stall the FMAs, so as far as they follow each
// other, `paced` of them are left to the caller. Returns the first of those, or else `harmless`.
TILECONV_INLINE const char* take_lines(Prefetch* prefetch, Index due, Index paced,
                                       const void* harmless) {
  if (!has_work(prefetch)) return static_cast<const char*>(harmless);
  ByteRuns& run = *prefetch->next;
  const std::uintptr_t first = run.next;
  const bool follow = first + paced * kCacheLine < run.end;
  if (follow) run.next += paced * kCacheLine;
  if (!follow || due > paced) prefetch_lines(prefetch, follow ? due - paced : due);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a line may begin before its tensor.
  return static_cast<const char*>(follow ? reinterpret_cast<const void*>(first) : harmless);
}

// The tiles that take most of the time. Unrolling the others too would double the compile time.
template <class T>
constexpr bool is_unrolled(Index rows, Index columns) {
  return sizeof(T) == sizeof(float) && columns <= rows &&
         rows * columns >= (kTileRows - 1) * kTileColumns;
}

// Most steps come in fours that advance a vector in b, and the same number of elements in a. Those
// need one entry of the table. Instructions count where the core's other thread decodes half.
inline constexpr int kEvenSteps = 4;

// That number, if it is 1 or a vector. Otherwise 0.
template <class T>
TILECONV_INLINE Index even_advance(const Product& product) {
  if (product.step_count < kEvenSteps) return 0;
  const Step* const end = product.steps + product.step_count / kEvenSteps * kEvenSteps;
  const Index advance = product.steps[1].a - product.steps[0].a;
  if (advance != 1 && advance != kLanes<T>) return 0;
  for (const Step* step = product.steps; step != end; step += kEvenSteps) {
    Index differs = 0;
    for (int i = 1; i < kEvenSteps; ++i)
      differs |= (step[i].a - step->a - i * advance) | (step[i].b - step->b - i * kLanes<T>);
    if (differs != 0) return 0;
  }
  return advance;
}

template <class T, bool kLanesInA, int kAdvance, int kRows, int kColumns>
TILECONV_INLINE void multiply_tile(const Product& product, Index first_row, Index first_column) {
  using V = Vector<T>;
  const Line* rows = product.rows + first_row;
  const Line* columns = product.columns + first_column;
  const T* a[kRows];
  const T* b[kColumns];
  V sums[kRows][kColumns];
  TILECONV_UNROLL
  for (int j = 0; j < kColumns; ++j)
    b[j] = pinned(static_cast<const T*>(product.b) + columns[j].in);
  TILECONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    a[r] = pinned(static_cast<const T*>(product.a) + rows[r].in);
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) sums[r][j] = V{};
  }

  const auto load_a = [](const T* from) { return kLanesInA ? load(from) : splat(*from); };
  [[maybe_unused]] const auto take_even_steps = [&](const Step at) __attribute__((always_inline)) {
    const T* passing_b[kColumns];
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) passing_b[j] = pinned(b[j] + at.b);
    Index in_a = at.a;
    TILECONV_UNROLL
    for (int i = 0; i < kEvenSteps; ++i) {
      asm volatile("" : "+r"(in_a));  // Or GCC would add it to each row's pointer.
      V held[kColumns];
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) held[j] = load(passing_b[j] + i * kLanes<T>);
      TILECONV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const V passing = splat(a[r][in_a + i * kAdvance]);
        TILECONV_UNROLL
        for (int j = 0; j < kColumns; ++j) accumulate<kColumns>(sums[r][j], passing, held[j]);
      }
    }
  };
  const auto take_step = [&](const Step at) __attribute__((always_inline)) {
    if constexpr (kColumns <= kRows) {
      V held[kColumns];
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) held[j] = loaded_once<kRows>(load(b[j] + at.b));
      TILECONV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const V passing = loaded_once<kColumns>(load_a(a[r] + at.a));
        TILECONV_UNROLL
        for (int j = 0; j < kColumns; ++j) sums[r][j] = fma(passing, held[j], sums[r][j]);
      }
    } else {
      V held[kRows];
      TILECONV_UNROLL
      for (int r = 0; r < kRows; ++r) held[r] = loaded_once<kColumns>(load_a(a[r] + at.a));
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const V passing = loaded_once<kRows>(load(b[j] + at.b));
        TILECONV_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][j] = fma(held[r], passing, sums[r][j]);
      }
    }
  };
  const Step* step = product.steps;
  const Step* const end = step + product.step_count;
  constexpr int kTogether = kAdvance == 0 ? 1 : kEvenSteps;
  const Step* const even_end = step + (product.step_count & -kTogether);
  while (step != even_end) {
    const Step* pause = even_end;
    if (has_work(product.prefetch)) {
      pause = step + smaller(even_end - step, kStepsBetweenPrefetches * (kAdvance == 0 ? 1 : 2));
      prefetch_ahead(product.prefetch, (pause - step) * kRows * kColumns);
    }
    for (; step != pause; step += kTogether) {
      if constexpr (kAdvance == 0) {
        take_step(*step);
      } else {
        take_even_steps(*step);
      }
    }
  }
  TILECONV_ROLLED
  for (; kTogether > 1 && step != end; ++step) take_step(*step);

  // Keeps the compiler from computing the addresses of c early, and spilling them round the loop.
  asm volatile("" ::: "memory");
  T* const c = static_cast<T*>(product.c);
  const T* const bias = static_cast<const T*>(product.bias);
  const Index bias_stride = product.bias_stride;
  const bool streams = !kLanesInA && product.streams;
  const auto finish = [&](auto total) __attribute__((always_inline)) {
    T* c_columns[kColumns];
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) c_columns[j] = c + columns[j].out;
    TILECONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Index row = rows[r].out;
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        sums[r][j] = total(sums[r][j], c_columns[j] + row, r, j);
        store_or_stream<kColumns>(c_columns[j] + row, sums[r][j], streams);
      }
    }
  };
  if (product.start == Start::zero) {
    finish([](V sum, const T*, int, int) { return sum; });
  } else if (product.start == Start::previous) {
    finish([](V sum, const T* at, int, int) { return sum + load(at); });
  } else if (kLanesInA || product.start == Start::column_bias) {
    finish([&](V sum, const T*, int, int j) {
      return sum + load(bias + (first_column + j) * bias_stride);
    });
  } else {
    finish([&](V sum, const T*, int r, int) { return sum + bias[(first_row + r) * bias_stride]; });
  }
  if (kLanesInA || product.moments == nullptr) return;
  TILECONV_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    VectorMoments<T> moments;
    TILECONV_UNROLL
    for (int r = 0; r < kRows; ++r) moments.take(sums[r][j]);
    moments.add_to(product.moments, first_column + j);
  }
}

// Rows and columns that register tiles of one shape cover.
struct Panel {
  Index first_row, end_row, first_column, end_column;
};

// A call for each tile would take as long as several steps.
template <class T, bool kLanesInA, int kAdvance, int kRows, int kColumns>
void multiply_panel(const Product& given, const Panel& given_panel) {
  const Product product = given;  // Stores could alias the originals.
  const Panel panel = given_panel;
  for (Index r = panel.first_row; r < panel.end_row; r += kRows) {
    for (Index j = panel.first_column; j < panel.end_column; j += kColumns) {
      multiply_tile<T, kLanesInA, kAdvance, kRows, kColumns>(product, r, j);
    }
  }
}

using PanelKernel = void (*)(const Product&, const Panel&);

template <class T, bool kLanesInA, int kAdvance, int kRows, int kColumns>
constexpr PanelKernel panel_kernel_or_null() {
  if constexpr (tile_fits(kRows, kColumns) && (!kLanesInA || kColumns <= kTileColumns)) {
    // Layers with few outputs spend their time in the tallest tiles.
    constexpr bool kTall = kAdvance == 1 && kColumns <= 2 && kRows + kColumns == kPointerRegisters;
    constexpr int kTaken = is_unrolled<T>(kRows, kColumns) || kTall ? kAdvance : 0;
    return multiply_panel<T, kLanesInA, kTaken, kRows, kColumns>;
  }
  return nullptr;
}

template <class T, bool kLanesInA, int kAdvance, int... kIndex>
PanelKernel panel_kernel(Index rows, Index columns, std::integer_sequence<int, kIndex...> /*all*/) {
  static constexpr PanelKernel kTable[] = {
      panel_kernel_or_null<T, kLanesInA, kAdvance, kIndex / kMaxTileSide + 1,
                           kIndex % kMaxTileSide + 1>()...};
  return kTable[(rows - 1) * kMaxTileSide + columns - 1];
}

// Cuts a length into pieces of at most `most` that differ by at most one: a last piece of one row
// would take nearly as long as a full one.
struct EvenPieces {
  Index size;        // Of the longer pieces, which come first.
  Index longer_end;  // Where they end.
  TILECONV_INLINE EvenPieces(Index length, Index most) : size(length), longer_end(length) {
    if (length <= most) return;
    const Index count = (length + most - 1) / most;
    size = (length + count - 1) / count;
    longer_end = (length - count * (size - 1)) * size;
  }
  TILECONV_INLINE Index at(Index position) const { return position < longer_end ? size : size - 1; }
  // Where the pieces that are as long as the one at `position` end.
  TILECONV_INLINE Index end_of_equals(Index position, Index length) const {
    return position < longer_end ? longer_end : length;
  }
};

template <class T, bool kLanesInA, int kAdvance = 0>
void multiply_block(const Product& product) {
  const Index row_count = product.row_count;
  const Index column_count = product.column_count;
  Index most_columns = kTileColumns;
  if (!kLanesInA && row_count < kTileRows) {
    most_columns = longest_side_beside(row_count);
  } else if (!kLanesInA && kTileColumns == 2 && column_count % 2 != 0) {
    most_columns = 3;  // A lone column would need a load for each FMA.
  }
  const EvenPieces columns(column_count, most_columns);
  const EvenPieces rows(row_count, longest_side_beside(columns.size));
  const bool resident = product.step_count * column_count * kVectorBytes <= kResidentBytes;
  for (Index j = 0, end_column = 0; j < column_count; j = end_column) {
    end_column = resident ? columns.end_of_equals(j, column_count) : j + columns.at(j);
    for (Index r = 0, end_row = 0; r < row_count; r = end_row) {
      end_row = rows.end_of_equals(r, row_count);
      constexpr std::make_integer_sequence<int, kMaxTileSide * kMaxTileSide> kAll;
      panel_kernel<T, kLanesInA, kAdvance>(rows.at(r), columns.at(j), kAll)(
          product, {r, end_row, j, end_column});
    }
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
