// The micro-kernel of a PanelProduct: see kernels.h. Without a table of steps, and with the next
// panel on its way, it keeps the FMA units busy even when all operands come from beyond L2.
#pragma once

#include <utility>

#include "cpu/kernels/simd/finish.h"
#include "cpu/kernels/simd/weight_stationary.h"

namespace tileconv::cpu::TILECONV_TARGET {

// Each row keeps a pointer, and the loop needs the other integer registers.
constexpr int panel_rows_beside(int columns) {
  return static_cast<int>(smaller(8, (kVectorRegisters - 1 - columns) / columns));
}

// Takes the lines that are due in the next `fmas` off the queue, as far as they follow each other,
// and returns the first. They are at most `most`, and what more is due is requested at once.
TILECONV_INLINE std::uintptr_t take_lines(Prefetch* prefetch, Index fmas, Index most,
                                          Index& lines) {
  ByteRuns& run = *prefetch->next;
  const std::uintptr_t first = run.next;
  const Index due = prefetch->rate * fmas / kPrefetchPeriod + 1;
  lines = smaller(smaller(due, most), static_cast<Index>(run.end - 1 - first) / kCacheLine);
  run.next += lines * kCacheLine;
  if (lines < due) prefetch_lines(prefetch, due - lines);
  return first;
}

// The operands of the following product. Each step requests the line that lies `pace` bytes on,
// which spreads them over all tiles: memory can't deliver a line for each step.
struct Ahead {
  const char *first, *end, *then, *then_end;
  Index pace;

  // When all are requested, the last ones are requested again.
  TILECONV_INLINE const char* take(Index steps) {
    const char* const taken = first;
    if (end - first > steps * pace) {
      first += steps * pace;
    } else if (then != nullptr) {
      *this = {then, then_end, nullptr, nullptr, pace};
    }
    return taken;
  }
};

// Runs `tiles` register tiles, one below the other.
template <class T, int kRows, int kColumns>
void multiply_panel_tiles(const PanelProduct& product, const Line* rows, Index tiles, Index column,
                          Index steps, Ahead& next) {
  using V = Vector<T>;
  const Index a_step = product.a_step;
  const Index b_step = product.b_step, pace = next.pace;
  const auto fetch = [](const V& /*sum*/, const T* at) { __builtin_prefetch(at); };
  const auto add = [](V& sum, const T* at) { sum += load(at); };
  for (; tiles > 0; --tiles, rows += kRows) {
    // The first steps each request a line of the queue, since a burst would stall the FMAs.
    Index lines = 0;
    std::uintptr_t line = 0;
    if (has_work(product.prefetch)) {
      line = take_lines(product.prefetch, steps * kRows * kColumns, product.runs->count, lines);
    }
    const char* ahead = next.take(steps);
    const T* a[kRows];
    V sums[kRows * kColumns] = {};
    const auto for_each_sum = [&](auto* first, auto visit) TILECONV_INLINED {
      TILECONV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        auto* const row = first + rows[r].out;
        TILECONV_UNROLL
        for (int j = 0; j < kColumns; ++j) visit(sums[r * kColumns + j], row + j * kLanes<T>);
      }
    };
    TILECONV_UNROLL
    for (int r = 0; r < kRows; ++r) a[r] = pinned(static_cast<const T*>(product.a) + rows[r].in);
    if (product.start == Start::previous || product.finish != nullptr)
      for_each_sum(static_cast<T*>(product.c) + column, fetch);
    if (product.finish != nullptr && product.finish->residual != nullptr)
      for_each_sum(static_cast<const T*>(product.finish->residual) + column, fetch);
    for (const StepRun* run = product.runs; run != product.runs + product.run_count; ++run) {
      const T* b = static_cast<const T*>(product.b) + run->b + column;
      const T* const end = b + run->count * b_step;
      Index at = run->a;
      const auto take_step = [&]() __attribute__((always_inline)) {
        asm("" : "+r"(at));  // Or GCC would step each row's pointer.
        if constexpr (kColumns > 1) {
          __builtin_prefetch(ahead, 0, 2);
          ahead += pace;
        }
        V held[kColumns];
        TILECONV_UNROLL
        for (int j = 0; j < kColumns; ++j) held[j] = loaded_once<kRows>(load(b + j * kLanes<T>));
        TILECONV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          // Also for one column: an FMA with an indexed operand is slower than the two apart.
          const V passing = loaded_once<2>(splat(a[r][at]));
          TILECONV_UNROLL
          for (int j = 0; j < kColumns; ++j)
            sums[r * kColumns + j] = fma(passing, held[j], sums[r * kColumns + j]);
        }
        b += b_step;
        at += a_step;
      };
      for (; lines > 0; --lines, line += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): a line may begin before its tensor.
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
        take_step();
      }
      while (b != end) take_step();
    }
    asm volatile("" ::: "memory");  // As in multiply_tile.
    T* const c = static_cast<T*>(product.c) + column;
    if (product.start == Start::previous) for_each_sum(c, add);
    if (const Finish* const finish = product.finish) {
      const T* const bias = static_cast<const T*>(finish->bias) + column;
      TILECONV_UNROLL
      for (int i = 0; i < kRows * kColumns; ++i) sums[i] += load(bias + i % kColumns * kLanes<T>);
      if (finish->residual != nullptr)
        for_each_sum(static_cast<const T*>(finish->residual) + column, add);
      clamp<T>(*finish, sums);
    }
    for_each_sum(c, [](const V& sum, T* at) { store(at, sum); });
  }
}

template <class T, int kColumns, int... kRowsLessOne>
void multiply_panel(const PanelProduct& product, Index column, Index steps, const void* next,
                    std::integer_sequence<int, kRowsLessOne...> /*all*/) {
  static constexpr decltype(&multiply_panel_tiles<T, 1, 1>) kTable[] = {
      multiply_panel_tiles<T, kRowsLessOne + 1, kColumns>...};
  constexpr Index kMostRows = sizeof...(kRowsLessOne);
  const auto* next_b = static_cast<const char*>(next);
  const auto* next_a = static_cast<const char*>(product.next_a);
  // Tiles that differ by at most one row, as in EvenPieces, but mostly without a division.
  const Index tiles = (product.row_count + kMostRows - 1) / kMostRows;
  const Index b_row_bytes = product.b_step * Index{sizeof(T)};
  // With an a to fetch as well, there is no time to spare.
  const Index pace = next_a != nullptr || b_row_bytes >= tiles * kCacheLine
                         ? kCacheLine
                         : static_cast<int>(b_row_bytes + tiles - 1) / static_cast<int>(tiles);
  Ahead ahead{next_b, next_b + steps * b_row_bytes, next_a,
              next_a + product.next_a_elements * sizeof(T), pace};
  Index size = kMostRows;
  while (size * tiles - product.row_count >= tiles) --size;
  const Index shorter = size * tiles - product.row_count;
  kTable[size - 1](product, product.rows, tiles - shorter, column, steps, ahead);
  if (shorter == 0) return;
  kTable[size - 2](product, product.rows + (tiles - shorter) * size, shorter, column, steps, ahead);
}

template <class T, int kColumns = kTileColumns>
TILECONV_INLINE void multiply_columns(const PanelProduct& product, Index column, Index count,
                                      Index steps, const void* next) {
  if constexpr (kColumns > 1) {
    if (count < kColumns)
      return multiply_columns<T, kColumns - 1>(product, column, count, steps, next);
  }
  multiply_panel<T, kColumns>(product, column * kLanes<T>, steps, next,
                              std::make_integer_sequence<int, panel_rows_beside(kColumns)>{});
}

template <class T>
void multiply_stationary_panel(const PanelProduct& panel) {
  Step steps[kLanes<T>];
  for (int s = 0; s < kLanes<T>; ++s)
    steps[s] = {panel.runs->a + s, panel.runs->b + s * panel.b_step};
  const Line column{0, 0};
  multiply_weight_stationary<T>({.a = panel.a,
                                 .b = panel.b,
                                 .c = panel.c,
                                 .rows = panel.rows,
                                 .row_count = panel.row_count,
                                 .columns = &column,
                                 .steps = steps,
                                 .prefetch = panel.prefetch});
}

template <class T>
void multiply_panels(const PanelProduct& given) {
  if (given.row_count == 0) return;
  PanelProduct product = given;
  Index steps = 0;
  for (Index run = 0; run < product.run_count; ++run) steps += product.runs[run].count;
  if (steps == 0) product.prefetch = nullptr;
  if (product.columns == 1 && product.run_count == 1 && steps == kLanes<T> && product.a_step == 1 &&
      product.row_count >= kPassingRows && product.start == Start::zero &&
      product.finish == nullptr) {
    return multiply_stationary_panel<T>(product);
  }
  const EvenPieces columns(product.columns, kTileColumns);
  for (Index j = 0; j < product.columns; j += columns.at(j)) {
    // The first columns bring much of b into the cache, so the last ones request the next panel.
    const bool last = j + columns.at(j) == product.columns;
    multiply_columns<T>(product, j, columns.at(j), steps, last ? product.next_b : product.b);
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
