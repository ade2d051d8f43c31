// Dot products of rows of weights, read from their tensor in any format, with rows of inputs.
// kernels.h has the contract.
#pragma once

#include "cpu/kernels/simd/multiply.h"
#include "cpu/kernels/simd/transpose.h"

namespace tileconv::cpu::TILECONV_TARGET {

// Lane i of the result is the sum of vector i's lanes, in the same order for every i.
template <class V, int kWidth, int kSpan = kWidth / 2>
TILECONV_INLINE V sums_of_lanes(V (&square)[kWidth]) {
  constexpr std::make_integer_sequence<int, kWidth> kAll;
  TILECONV_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    square[i] = shuffle<Swap<kWidth, kSpan>, 0>(square[i], square[i + kSpan], kAll) +
                shuffle<Swap<kWidth, kSpan>, 1>(square[i], square[i + kSpan], kAll);
  }
  if constexpr (kSpan > 1) return sums_of_lanes<V, kWidth, kSpan / 2>(square);
  return square[0];
}

template <class T, class Stored, int kColumns>
void dot_tile(const DotProducts& dots, Index first_row, Index first_column) {
  using V = Vector<T>;
  // Rows beyond the last repeat it, and are dropped.
  const Index rows = smaller(kTileRows, dots.weight_rows - first_row);
  const Stored* weights[kTileRows];
  const T* inputs[kColumns];
  V sums[kTileRows][kColumns];
  TILECONV_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    weights[r] = pinned(static_cast<const Stored*>(dots.weights) +
                        (first_row + smaller(r, rows - 1)) * dots.weight_stride);
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) sums[r][j] = V{};
  }
  TILECONV_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    inputs[j] = pinned(static_cast<const T*>(dots.inputs) + (first_column + j) * dots.input_stride);
  }
  const auto take_step = [&](auto load_from) __attribute__((always_inline)) {
    V held[kColumns];
    TILECONV_UNROLL
    for (int j = 0; j < kColumns; ++j) held[j] = loaded_once<kTileRows>(load_from(inputs[j]));
    TILECONV_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const V passing = loaded_once<kColumns>(load_from(weights[r]));
      TILECONV_UNROLL
      for (int j = 0; j < kColumns; ++j) sums[r][j] = fma(passing, held[j], sums[r][j]);
    }
  };
  const Index rest = dots.length % kLanes<T>;
  const Index whole = dots.length - rest;
  for (Index at = 0; at < whole;) {
    const Index pause = smaller(whole, at + kStepsBetweenPrefetches * kLanes<T>);
    prefetch_ahead(dots.prefetch, kStepsBetweenPrefetches * kTileRows * kColumns);
    for (; at < pause; at += kLanes<T>) take_step([at](const auto* row) { return load(row + at); });
  }
  if (rest > 0) take_step([=](const auto* row) { return load_first(row + whole, rest); });

  constexpr int kSums = kTileRows * kColumns;
  T added[kSums + kLanes<T>];
  TILECONV_UNROLL
  for (int first = 0; first < kSums; first += kLanes<T>) {
    V square[kLanes<T>];
    TILECONV_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      square[i] = first + i < kSums ? sums[(first + i) % kTileRows][(first + i) / kTileRows] : V{};
    }
    store(added + first, sums_of_lanes(square));
  }
  T* totals = static_cast<T*>(dots.sums) + first_column * dots.sum_stride + first_row;
  for (int j = 0; j < kColumns; ++j, totals += dots.sum_stride) {
    TILECONV_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (r < rows) totals[r] += added[j * kTileRows + r];
    }
  }
}

template <class T, class Stored, int kColumns = kTileColumns>
TILECONV_INLINE void dot_tile_of(Index columns, const DotProducts& dots, Index row, Index column) {
  if (columns == kColumns) return dot_tile<T, Stored, kColumns>(dots, row, column);
  if constexpr (kColumns > 1) dot_tile_of<T, Stored, kColumns - 1>(columns, dots, row, column);
}

// A tile's weights stay in L1 while the inputs pass by.
template <class T, class Stored>
void dot_products(const DotProducts& dots) {
  const EvenPieces columns(dots.input_rows, kTileColumns);
  for (Index r = 0; r < dots.weight_rows; r += kTileRows) {
    for (Index j = 0; j < dots.input_rows; j += columns.at(j)) {
      dot_tile_of<T, Stored>(columns.at(j), dots, r, j);
    }
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
