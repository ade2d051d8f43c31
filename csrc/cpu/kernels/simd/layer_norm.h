// Layer norm. Its passes over a row find that in the cache.
//
// A row's statistics are a center near its mean, and the inverse of the standard deviation. The
// rest of the mean is summed again in the backward pass, so that no more is saved than torch saves.
#pragma once

#include "cpu/kernels/norm.h"
#include "cpu/kernels/simd/lanes.h"

namespace tileconv::cpu::TILECONV_TARGET {

// Calls visit(column, lanes) for each vector from `begin` to `end`.
template <class T, class Visit>
TILECONV_INLINE void for_each_vector(Index begin, Index end, Visit visit) {
  for (; begin + kLanes<T> <= end; begin += kLanes<T>) visit(begin, AllLanes<T>{});
  if (begin < end) visit(begin, FirstLanes<T>{end - begin});
}

struct RowMeans {
  double first = 0, second = 0;
};

// Of the two vectors that add(column, lanes, first, second) adds to.
template <class T, class Add>
TILECONV_INLINE RowMeans row_means(Index length, Add add) {
  constexpr Index kStretch = 32 * kLanes<T>;  // Rounding errors grow with the length of a sum.
  RowMeans sums;
  for (Index begin = 0; begin < length; begin += kStretch) {
    Vector<T> first{}, second{};
    for_each_vector<T>(begin, smaller(length, begin + kStretch),
                       [&](Index column, auto lanes)
                           TILECONV_INLINED { add(column, lanes, first, second); });
    sums.first += sum_of_lanes<T>(first);
    sums.second += sum_of_lanes<T>(second);
  }
  const double share = 1 / static_cast<double>(length);
  return {sums.first * share, sums.second * share};
}

template <class T>
TILECONV_INLINE T* row_of(const Rows& rows, Index row) {
  return static_cast<T*>(rows.data) + row * rows.stride;
}

// The means of a row's deviations from a center, and of their squares.
template <class T>
TILECONV_INLINE RowMeans row_moments(const LayerPatch& patch, Index row, T center) {
  const T* x = row_of<T>(patch.x, row);
  return row_means<T>(patch.length,
                      [=](Index i, auto lanes, auto& sum, auto& squares) TILECONV_INLINED {
                        const Vector<T> deviation = lanes.only(lanes.load(x + i) - center);
                        sum += deviation;
                        squares = fma(deviation, deviation, squares);
                      });
}

// Each step goes through so many rows, so that the end of one sum overlaps the next row's.
inline constexpr Index kRowsTogether = 16;

template <class T>
void layer_forward(const LayerPatch& given) {
  const LayerPatch patch = given;
  const auto statistics = [&](Index row) {
    return static_cast<T*>(patch.statistics) + row * kLayerStatistics;
  };
  const auto *weight = static_cast<const T*>(patch.weight),
             *bias = static_cast<const T*>(patch.bias);
  for (Index begin = 0; begin < patch.rows; begin += kRowsTogether) {
    const Index end = smaller(patch.rows, begin + kRowsTogether);
    T rests[kRowsTogether];
    for (Index row = begin; row < end; ++row) {
      const T first = *row_of<T>(patch.x, row);
      statistics(row)[0] = static_cast<T>(first + row_moments(patch, row, first).first);
    }
    for (Index row = begin; row < end; ++row) {
      const auto [rest, squares] = row_moments(patch, row, statistics(row)[0]);
      const double variance = squares - rest * rest;
      rests[row - begin] = static_cast<T>(rest);
      statistics(row)[1] =
          static_cast<T>(1 / __builtin_sqrt((variance < 0 ? 0 : variance) + patch.eps));
    }
    for (Index row = begin; row < end; ++row) {
      const T center = statistics(row)[0], rest = rests[row - begin], inverse = statistics(row)[1];
      const T* x = row_of<T>(patch.x, row);
      T* result = row_of<T>(patch.result, row);
      for_each_vector<T>(0, patch.length, [&](Index i, auto lanes) TILECONV_INLINED {
        prefetch(x + i, (end - begin) * patch.x.stride);
        const Vector<T> normal = (lanes.load(x + i) - center - rest) * inverse;
        lanes.store(result + i, fma(normal, lanes.load(weight + i), lanes.load(bias + i)));
      });
    }
  }
}

template <class T>
void layer_backward(const LayerPatch& given) {
  const LayerPatch patch = given;
  const auto* weight = static_cast<const T*>(patch.weight);
  auto *weight_sums = static_cast<T*>(patch.weight_sums),
       *bias_sums = static_cast<T*>(patch.bias_sums);
  for (Index row = 0; row < patch.rows; ++row) {
    const T* statistics = static_cast<const T*>(patch.statistics) + row * kLayerStatistics;
    const T center = statistics[0], inverse = statistics[1];
    const auto rest = static_cast<T>(row_moments(patch, row, center).first);
    const T *x = row_of<T>(patch.x, row), *grad = row_of<T>(patch.grad, row);
    const auto normal_at = [&](Index i, auto lanes) TILECONV_INLINED {
      return lanes.only((lanes.load(x + i) - center - rest) * inverse);
    };
    const RowMeans means = row_means<T>(
        patch.length, [&](Index i, auto lanes, auto& sum, auto& products) TILECONV_INLINED {
          prefetch(x + i, patch.rows * patch.x.stride);
          prefetch(grad + i, patch.rows * patch.grad.stride);
          const Vector<T> normal = normal_at(i, lanes), given_grad = lanes.load(grad + i);
          const Vector<T> weighted = given_grad * lanes.load(weight + i);
          sum += weighted;
          products = fma(weighted, normal, products);
          store(weight_sums + i, fma(given_grad, normal, load(weight_sums + i)));
          store(bias_sums + i, given_grad + load(bias_sums + i));
        });
    if (patch.result.data == nullptr) continue;
    T* x_grad = row_of<T>(patch.result, row);
    const auto offset = static_cast<T>(means.first), tilt = static_cast<T>(-means.second);
    for_each_vector<T>(0, patch.length, [&](Index i, auto lanes) TILECONV_INLINED {
      const Vector<T> centered = lanes.load(grad + i) * lanes.load(weight + i) - offset;
      lanes.store(x_grad + i, fma(normal_at(i, lanes), splat(tilt), centered) * inverse);
    });
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
