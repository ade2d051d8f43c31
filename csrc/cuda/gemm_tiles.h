// The tiles of each primitive of the GEMM, and how its results leave the registers.
#pragma once

#include "cuda/gemm_product.h"

namespace tileconv::cuda {

template <class T, int kWidth>
struct CorrelateTiles {
  using PatchTile = Tile<T, kTileHeight, kStepChunks>;
  using WeightTile = Tile<T, kWidth, kStepChunks>;
  using ResultTile = Tile<T, kTileHeight, kWidth / kChunkSize<T>>;

  Sum<T> bias[kWidth];
  union {
    struct {
      PatchTile patches;
      WeightTile weights;
    } buffers[kBuffers];
    // The result leaves through shared memory, so that its stores suit y's layout.
    ResultTile result;
  };

  TILECONV_DEVICE void load_bias(const void* all, Index first, unsigned count) {
    const unsigned thread = thread_index();
    if (thread >= kWidth) return;
    const T* mine = advance(static_cast<const T*>(all), first + thread);
    store_shared(bias + thread, widen(load_global(mine, all != nullptr && thread < count)));
  }

  template <class ProductType>
  TILECONV_DEVICE void write_result(const ProductType& product) {
    Pack<Sum<T>, 2> start{};
    product.for_my_pairs(
        [&](unsigned column) {
          start = load_shared(reinterpret_cast<Pack<Sum<T>, 2>*>(bias + column));
        },
        [&](unsigned row, unsigned column, Sum<T> even, Sum<T> odd) {
          const Sum<T> pair[2] = {even + start.at[0], odd + start.at[1]};
          T* const target = result.element(row, column);
          if constexpr (sizeof(T) == 2) {
            store_shared(reinterpret_cast<std::uint32_t*>(target), narrow_word<T>(pair));
          } else {
            store_shared(reinterpret_cast<Pack<T, 2>*>(target), {{pair[0], pair[1]}});
          }
        });
  }
};

template <class T, int kWidth>
struct ReduceTiles {
  static constexpr int kStepRows = kStepChunks * kChunkSize<T>;
  static constexpr int kPeriod = kGemmThreads / kStepRows;  // Steps that share one fill of sites.
  using XTile = Tile<T, kStepRows, kTileHeight / kChunkSize<T>>;
  using YTile = Tile<T, kStepRows, kWidth / kChunkSize<T>>;

  XTile x[kBuffers];
  YTile y[kBuffers];

  // A step's part of the bias gradient.
  TILECONV_DEVICE Sum<T> sum_my_column(unsigned buffer) {
    Sum<T> sum = 0;
    TILECONV_UNROLL
    for (int row = 0; row < kStepRows; ++row) {
      sum += widen(load_shared(y[buffer].element(row, thread_index())));
    }
    return sum;
  }
};

// A block's place in the partial sums. `channels` counts those of its group from its first one on.
struct SumsPlace {
  Index split, first_channel, channels, first_column;
};

template <class ProductType, class S>
TILECONV_DEVICE void write_partial_sums(const PartialSums& sums, const SumsPlace& place,
                                        const ProductType& product, S bias, bool has_bias) {
  const auto count = [](Index left) { return left < kTileHeight ? unsigned(left) : kTileHeight; };
  const unsigned channels = count(place.channels);
  const unsigned columns = count(sums.bias_column - place.first_column);
  S* const corner = static_cast<S*>(sums.data) +
                    (place.split - sums.first_split) * sums.split_pitch +
                    place.first_channel * sums.row_pitch + place.first_column;
  S* row = nullptr;
  product.for_my_pairs([&](unsigned channel) { row = advance(corner, channel * sums.row_pitch); },
                       [&](unsigned column, unsigned channel, S even, S odd) {
                         store_global(advance(row, column), even,
                                      column < columns && channel < channels);
                         store_global(advance(advance(row, sums.row_pitch), column), odd,
                                      column < columns && channel + 1 < channels);
                       });
  const unsigned thread = thread_index();
  store_global(advance(corner, thread * sums.row_pitch + sums.bias_column), bias,
               has_bias && thread < channels);
}

}  // namespace tileconv::cuda
