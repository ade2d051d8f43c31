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

inline constexpr Index kSlowPace = kCacheLine / kEvenSteps;

// How a tile finds its steps. Each way gives the same sums.
enum class Walk : std::uint8_t {
  any,
  listed,  // It takes kEvenSteps at a time, as those below do.
  one_run,
  dense,        // One run of neighbours in a.
  dense_paced,  // And kEvenSteps of them request just one line.
};

// Some register tiles, one below the other.
struct PanelTiles {
  const Line* rows;
  Index count, column, steps;
  const Step* listed;  // Optional. Short runs are faster as one list.
};

// A tile may have just a few dozen steps, so all that can be is worked out before the first.
template <class T, int kRows, int kColumns, Walk kWalk>
void multiply_panel_tiles(const PanelProduct& product, const PanelTiles& tiles, Ahead& next) {
  using V = Vector<T>;
  constexpr bool kOneRun = kWalk != Walk::any, kDense = kWalk >= Walk::dense;
  constexpr int kTogether = kOneRun ? kEvenSteps : 1;
  constexpr int kLinesAhead = kColumns == 1 ? 0 : (kWalk == Walk::dense_paced ? 1 : kTogether);
  const Index a_step = product.a_step, b_step = product.b_step;
  const Index column = tiles.column, steps = tiles.steps, pace = kTogether * next.pace;
  const auto fetch = [](const V& /*sum*/, const T* at) { __builtin_prefetch(at); };
  const auto add = [](V& sum, const T* at) { sum += load(at); };
  const T* const first_b = static_cast<const T*>(product.b) + column;
  const StepRun* const runs = product.runs;
  const StepRun only_run = kDense || kWalk == Walk::one_run ? *runs : StepRun{0, 0, steps};
  const Index run_count = kOneRun ? 1 : product.run_count;
  const Index due =
      has_work(product.prefetch) ? lines_due(product.prefetch, steps * kRows * kColumns) : 0;
  const auto rounds = static_cast<int>(steps / kTogether);
  const Index paced = smaller(due, rounds);
  const Index line_pace = paced == 0 ? 0 : static_cast<int>(paced * kCacheLine - 1) / rounds + 1;
  for (const Line *rows = tiles.rows, *end = rows + tiles.count * kRows; rows != end;
       rows += kRows) {
    const char* ahead = next.take(steps);
    const char* line = take_lines(product.prefetch, due, paced, first_b);
    V sums[kRows * kColumns];
    TILECONV_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) sums[i] = V{};  // An initializer becomes a memset.
    const auto for_each_sum = [&](auto* first, auto visit) TILECONV_INLINED {
      TILECONV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        auto* const row = first + rows[r].out;
        TILECONV_UNROLL
        for (int j = 0; j < kColumns; ++j) visit(sums[r * kColumns + j], row + j * kLanes<T>);
      }
    };
    if (product.start == Start::previous || product.finish != nullptr)
      for_each_sum(static_cast<T*>(product.c) + column, fetch);
    if (product.finish != nullptr && product.finish->residual != nullptr)
      for_each_sum(static_cast<const T*>(product.finish->residual) + column, fetch);
    const T* a[kRows];
    TILECONV_UNROLL
    for (int r = 0; r < kRows; ++r) a[r] = pinned(static_cast<const T*>(product.a) + rows[r].in);
    for (Index number = 0; number < run_count; ++number) {
      const StepRun run = kOneRun ? only_run : runs[number];
      const T* b = first_b + run.b;
      Index at = run.a;
      const Step* listed = tiles.listed;
      // A dense walk leaves `at` behind by `later`.
      const auto take_step = [&](int later) __attribute__((always_inline)) {
        if constexpr (kWalk == Walk::listed) {
          at = listed->a;
          b = first_b + (listed++)->b;
        }
        asm volatile("" : "+r"(at), "+r"(b));  // Or GCC would step each row's pointer.
        V held[kColumns];
        TILECONV_UNROLL
        for (int j = 0; j < kColumns; ++j) held[j] = load(b + j * kLanes<T>);
        TILECONV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const V passing = splat(a[r][at + (kDense ? later : 0)]);
          TILECONV_UNROLL
          for (int j = 0; j < kColumns; ++j)
            accumulate<kColumns>(sums[r * kColumns + j], passing, held[j]);
        }
        b += b_step;
        if (!kDense) at += a_step;
      };
      for (auto left = static_cast<std::uint64_t>(run.count) / kTogether; left > 0; --left) {
        __builtin_prefetch(line, 0, 2);
        TILECONV_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          if (i < kLinesAhead) __builtin_prefetch(ahead + i * kCacheLine, 0, 2);
          take_step(i);
        }
        if (kDense) at += kTogether;
        ahead += pace;
        line += line_pace;
      }
      TILECONV_ROLLED
      for (Index left = run.count & (kTogether - 1); left > 0; --left) {
        take_step(0);
        if (kDense) ++at;
      }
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

template <class T, int kRows, int kColumns>
void walk_panel_tiles(const PanelProduct& product, const PanelTiles& tiles, Ahead& next) {
  constexpr bool kTall = kIsSingle<T> && kColumns <= 2 && kRows > kTileRows;  // For thin layers.
  if constexpr (is_unrolled<T>(kRows, kColumns) || kTall) {
    const bool dense = product.a_step == 1 && product.run_count == 1;
    if (dense && next.pace <= kSlowPace)
      return multiply_panel_tiles<T, kRows, kColumns, Walk::dense_paced>(product, tiles, next);
    if (dense) return multiply_panel_tiles<T, kRows, kColumns, Walk::dense>(product, tiles, next);
    if (tiles.listed != nullptr)
      return multiply_panel_tiles<T, kRows, kColumns, Walk::listed>(product, tiles, next);
    if (product.run_count == 1)
      return multiply_panel_tiles<T, kRows, kColumns, Walk::one_run>(product, tiles, next);
  }
  multiply_panel_tiles<T, kRows, kColumns, Walk::any>(product, tiles, next);
}

// `tiles` gives the column and the steps.
template <class T, int kColumns, int... kRowsLessOne>
void multiply_panel(const PanelProduct& product, PanelTiles tiles, const void* next,
                    std::integer_sequence<int, kRowsLessOne...> /*all*/) {
  static constexpr decltype(&walk_panel_tiles<T, 1, 1>) kTable[] = {
      walk_panel_tiles<T, kRowsLessOne + 1, kColumns>...};
  constexpr Index kMostRows = sizeof...(kRowsLessOne);
  const auto* next_b = static_cast<const char*>(next);
  const auto* next_a = static_cast<const char*>(product.next_a);
  // Tiles that differ by at most one row, as in EvenPieces, but mostly without a division.
  const Index count = (product.row_count + kMostRows - 1) / kMostRows;
  const Index b_row_bytes = product.b_step * Index{sizeof(T)}, b_bytes = tiles.steps * b_row_bytes;
  const Index a_bytes = product.next_a_elements * Index{sizeof(T)};
  Index pace = kCacheLine;
  if (next_a != nullptr) {  // No tile requests both.
    if (a_bytes + b_bytes <= (count - 1) * tiles.steps * kSlowPace) pace = kSlowPace;
  } else if (b_row_bytes < count * kCacheLine) {
    pace = static_cast<int>(b_row_bytes + count - 1) / static_cast<int>(count);
  }
  Ahead ahead{next_b, next_b + b_bytes, next_a, next_a + a_bytes, pace};
  Index size = kMostRows;
  while (size * count - product.row_count >= count) --size;
  const Index shorter = size * count - product.row_count;
  tiles.rows = product.rows;
  tiles.count = count - shorter;
  kTable[size - 1](product, tiles, ahead);
  if (shorter == 0) return;
  tiles.rows += tiles.count * size;
  tiles.count = shorter;
  kTable[size - 2](product, tiles, ahead);
}

template <class T, int kColumns = kTileColumns>
TILECONV_INLINE void multiply_columns(const PanelProduct& product, const PanelTiles& tiles,
                                      Index count, const void* next) {
  if constexpr (kColumns > 1) {
    if (count < kColumns) return multiply_columns<T, kColumns - 1>(product, tiles, count, next);
  }
  multiply_panel<T, kColumns>(product, tiles, next,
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

TILECONV_INLINE void list_steps(const PanelProduct& product, Step* steps) {
  for (const StepRun* run = product.runs; run != product.runs + product.run_count; ++run) {
    Step step{run->a, run->b};
    TILECONV_ROLLED
    for (Index i = run->count; i > 0; --i, step.a += product.a_step, step.b += product.b_step)
      *steps++ = step;
  }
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
  constexpr Index kMostListed = 512;
  Step listed[kMostListed];
  const bool lists = kIsSingle<T> && product.run_count > 1 && steps <= kMostListed;
  if (lists) list_steps(product, listed);
  const EvenPieces columns(product.columns, kTileColumns);
  for (Index j = 0; j < product.columns; j += columns.at(j)) {
    // The first columns bring much of b into the cache, so the last ones request the next panel.
    const bool last = j + columns.at(j) == product.columns;
    const PanelTiles tiles{
        .column = j * kLanes<T>, .steps = steps, .listed = lists ? listed : nullptr};
    multiply_columns<T>(product, tiles, columns.at(j), last ? product.next_b : product.b);
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
