// Both primitives as an implicit GEMM whose rows are pointers and masks.
#include "cuda/gemm_tiles.h"
#include "cuda/launch.h"
#include "cuda/masked_gemm_plan.h"

namespace tileconv::cuda {
namespace {

// Where a row's first tap lies, which may be in the padding, and the taps that it lacks.
struct alignas(kChunkBytes) MaskedRow {
  char* first;
  std::uint32_t lacks;
};

// The bits of the positions along an axis from `first` on that lie in the input.
TILECONV_DEVICE std::uint32_t bits_inside(const MaskedAxis& axis, int first) {
  const auto bit_at = [&](int position) {
    return axis.first_bit << std::max(std::min(position - first, axis.span), 0);
  };
  return bit_at(axis.input) - bit_at(0);
}

// The sites of kGemmThreads rows, a thread for each.
struct MaskedRows {
  MaskedRow x[kGemmThreads], y[kGemmThreads];

  // The tensors are given from the block's first channel on.
  TILECONV_DEVICE void fill(const MaskedGemm& plan, int first_row, char* source, char* target) {
    int rest = first_row + static_cast<int>(thread_index());
    const bool exists = rest < plan.rows;
    std::uint32_t has = plan.has_depth ? 0 : 1;
    TILECONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      if (a == 0 && !plan.has_depth) break;
      const MaskedAxis& axis = plan.axes[a];
      const int output = axis.outputs.take_digit(rest);
      const int first = output * axis.stride - axis.pad;
      source = advance(source, Index{first} * axis.x_bytes);
      target = advance(target, Index{output} * axis.y_bytes);
      has |= bits_inside(axis, first);
    }
    const Offset image = static_cast<unsigned>(rest);
    store_shared(x + thread_index(),
                 {advance(source, image * plan.x_image_bytes), exists ? ~has : ~0U});
    store_shared(y + thread_index(),
                 {advance(target, image * plan.y_image_bytes), exists ? kNoTapBit : ~0U});
  }
};

template <class T>
TILECONV_DEVICE char* at_channel(const void* tensor, int channel) {
  return pinned(advance(static_cast<char*>(const_cast<void*>(tensor)), channel * sizeof(T)));
}

// A chunk of a row: its tap, with the offset of its channels.
TILECONV_DEVICE MaskedTap locate_chunk(const MaskedGemm& plan, int chunk) {
  const int within_tap = plan.chunks_per_tap.take_digit(chunk);
  const MaskedTap& tap = plan.taps[std::min(chunk, int{kMaxMaskedTaps})];
  return {tap.offset + within_tap * kChunkBytes, tap.needs};
}

TILECONV_DEVICE MaskedTap pinned_tap(const MaskedTap& tap) {
  return {pinned(tap.offset), pinned(tap.needs)};
}

// This thread's chunk of a row of y, which has a single tap.
template <class TileType>
TILECONV_DEVICE MaskedTap locate_my_channels(int channels) {
  const int chunk = TileType::my_chunk();
  return {chunk * kChunkBytes,
          chunk * kChunkSize<typename TileType::Element> < channels ? 1 : kNoTapBit};
}

// A thread's chunks of a tile, in any of the buffers.
template <class TileType>
class MyChunks {
  using T = typename TileType::Element;

 public:
  using Rows = MaskedRow[TileType::kTurns];

  TILECONV_DEVICE MyChunks(TileType& first_buffer, const MaskedRow* sites)
      : first_(pinned_shared(&first_buffer.at[TileType::my_first_row()][TileType::my_chunk()])),
        sites_(pinned_shared(sites + TileType::my_first_row())) {}

  // All before any copy: the hardware makes a copy wait for the reads of shared memory before it.
  TILECONV_DEVICE void find(Rows& rows, unsigned first_row) const {
    TileType::template for_my_chunks<true>([&](int turn, unsigned, unsigned) {
      rows[turn] = load_shared(sites_ + first_row + turn * TileType::kRowsPerTurn);
    });
  }

  TILECONV_DEVICE void copy(const Rows& rows, const MaskedTap& tap, unsigned buffer_bytes) const {
    Chunk<T>* const first =
        reinterpret_cast<Chunk<T>*>(reinterpret_cast<std::byte*>(first_) + buffer_bytes);
    TileType::template for_my_chunks<true>([&](int turn, unsigned, unsigned) {
      copy_async(first + turn * TileType::kRowsPerTurn * TileType::kPitch,
                 reinterpret_cast<const T*>(advance(rows[turn].first, tap.offset)),
                 (rows[turn].lacks & tap.needs) == 0);
    });
  }

 private:
  Chunk<T>* const first_;
  const MaskedRow* const sites_;
};

template <class Traits>
struct MaskedCorrelate : Traits {
  using Arguments = MaskedCorrelation;
  using T = typename Traits::Element;
  using Traits::kWidth;
  using Tiles = CorrelateTiles<T, kWidth>;
  using PatchTile = typename Tiles::PatchTile;
  using WeightTile = typename Tiles::WeightTile;
  using ResultTile = typename Tiles::ResultTile;

  struct Shared {
    MaskedRows rows;
    Tiles tiles;
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared);

  static TILECONV_DEVICE void run(const Arguments& plan, Index block) {
    Shared& shared = *pinned_shared(reinterpret_cast<Shared*>(shared_memory()));
    int rest = static_cast<int>(block);
    const int first_channel = plan.channel_tiles.take_digit(rest) * kWidth;
    const int group = plan.groups.take_digit(rest);
    const unsigned channels = std::min(plan.out_channels - first_channel, int{kWidth});
    const int channel_of_all = group * plan.out_channels + first_channel;
    shared.tiles.load_bias(plan.bias, channel_of_all, channels);
    shared.rows.fill(plan, rest * kTileHeight, at_channel<T>(plan.x, group * plan.in_channels),
                     at_channel<T>(plan.y, channel_of_all));
    barrier();

    const MyChunks<PatchTile> patches(shared.tiles.buffers[0].patches, shared.rows.x);
    MaskedRow patch_rows[PatchTile::kTurns];
    patches.find(patch_rows, 0);
    // Rows beyond the channels repeat the last one. Their results are never stored.
    const MyChunks<WeightTile> weights(shared.tiles.buffers[0].weights, shared.rows.x);
    MaskedRow weight_rows[WeightTile::kTurns] = {};
    WeightTile::template for_my_chunks<true>([&](int turn, unsigned row, unsigned) {
      const Offset channel = channel_of_all + std::min(row, channels - 1);
      weight_rows[turn].first =
          pinned(advance(static_cast<char*>(const_cast<void*>(plan.weights)),
                         channel * static_cast<unsigned>(plan.steps * kStepChunks * kChunkBytes)));
    });
    const int first_chunk = pinned<int>(PatchTile::my_chunk());

    Product<Traits, PatchTile, WeightTile, false> product;
    run_pipeline<kNoRefills>(
        plan.steps, [](int) {},
        [&](int step, unsigned buffer) {
          const int chunk = first_chunk + step * kStepChunks;
          const unsigned bytes = buffer * sizeof(shared.tiles.buffers[0]);
          patches.copy(patch_rows, locate_chunk(plan, chunk), bytes);
          weights.copy(weight_rows, {chunk * kChunkBytes, 0}, bytes);
        },
        [&](unsigned buffer) {
          product.add(shared.tiles.buffers[buffer].patches, shared.tiles.buffers[buffer].weights);
        },
        [](unsigned) {});

    barrier();
    shared.tiles.write_result(product);
    barrier();
    const MaskedTap mine = locate_my_channels<ResultTile>(channels);
    ResultTile::template for_my_chunks<true>([&](int, unsigned row, unsigned chunk) {
      const MaskedRow target = load_shared(shared.rows.y + row);
      store_global(reinterpret_cast<Chunk<T>*>(advance(target.first, mine.offset)),
                   load_shared(&shared.tiles.result.at[row][chunk]),
                   (target.lacks & mine.needs) == 0);
    });
  }
};

template <class Traits>
struct MaskedReduce : Traits {
  using Arguments = MaskedReduction;
  using T = typename Traits::Element;
  using Traits::kWidth;
  using Tiles = ReduceTiles<T, kWidth>;
  using XTile = typename Tiles::XTile;
  using YTile = typename Tiles::YTile;

  struct Shared {
    MaskedRows rows;
    Tiles tiles;
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared);

  static TILECONV_DEVICE void run(const Arguments& plan, Index block) {
    Shared& shared = *pinned_shared(reinterpret_cast<Shared*>(shared_memory()));
    int split = static_cast<int>(block);
    const int first_channel = plan.channel_tiles.take_digit(split) * kWidth;
    const int group = plan.groups.take_digit(split);
    const int first_column = plan.column_tiles.take_digit(split) * kTileHeight;
    const int channel_of_all = group * plan.out_channels + first_channel;
    const int channels = plan.out_channels - first_channel;
    const int steps_per_split = static_cast<int>(plan.sums.pieces_per_split);
    const int first_step = pinned(split * steps_per_split);
    const MaskedTap x_tap =
        pinned_tap(locate_chunk(plan, first_column / kChunkSize<T> + XTile::my_chunk()));
    const MaskedTap y_tap = pinned_tap(locate_my_channels<YTile>(channels));
    const MyChunks<XTile> x(shared.tiles.x[0], shared.rows.x);
    const MyChunks<YTile> y(shared.tiles.y[0], shared.rows.y);
    char* const x_first = at_channel<T>(plan.x, group * plan.in_channels);
    char* const y_first = at_channel<T>(plan.y, channel_of_all);
    const bool sums_bias = first_column == 0 && thread_index() < kWidth;

    Product<Traits, XTile, YTile, true> product;
    Sum<T> bias = 0;
    run_pipeline<Tiles::kPeriod>(
        std::min(plan.steps - first_step, steps_per_split),
        [&](int step) {
          shared.rows.fill(plan, (first_step + step) * Tiles::kStepRows, x_first, y_first);
        },
        [&](int step, unsigned buffer) {
          const unsigned first = static_cast<unsigned>(step) % Tiles::kPeriod * Tiles::kStepRows;
          MaskedRow x_rows[XTile::kTurns], y_rows[YTile::kTurns] = {};
          x.find(x_rows, first);
          y.find(y_rows, first);
          x.copy(x_rows, x_tap, buffer * sizeof(XTile));
          y.copy(y_rows, y_tap, buffer * sizeof(YTile));
        },
        [&](unsigned buffer) {
          product.add(shared.tiles.x[buffer], shared.tiles.y[buffer]);
          if (sums_bias) bias += shared.tiles.sum_my_column(buffer);
        },
        [](unsigned) {});
    write_partial_sums(plan.sums, {split, channel_of_all, channels, first_column}, product, bias,
                       sums_bias);
  }
};

}  // namespace

void correlate_masked(std::span<const MaskedCorrelation> phases, const GemmVariant& variant,
                      const Options& options) {
  visit_gemm_variant(variant, [&]<class Traits>(Traits) {
    if constexpr (Traits::kTensorCores) {
      using Kernel = MaskedCorrelate<Traits>;
      launch_phases<Kernel>(phases, Kernel::kMaxSharedBytes, options);
    }
  });
}

PartialSums reduce_masked(const MaskedReduction& plan, const GemmVariant& variant,
                          const Options& options) {
  PartialSums sums;
  visit_gemm_variant(variant, [&]<class Traits>(Traits) {
    if constexpr (Traits::kTensorCores) {
      using Kernel = MaskedReduce<Traits>;
      sums = launch_splits<Kernel>(plan, variant.dtype, Kernel::kMaxSharedBytes, options);
    }
  });
  return sums;
}

}  // namespace tileconv::cuda
