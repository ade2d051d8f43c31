// Partial sums of w = patches(x)^T * y, as an implicit GEMM, and of the bias gradient.
#include "cuda/gemm_product.h"
#include "cuda/launch.h"

namespace tileconv::cuda {
namespace {

template <class Traits>
struct Reduce : Traits {
  using Arguments = GemmReduction;
  using T = typename Traits::Element;
  using Traits::kWidth;
  static constexpr int kStepRows = kStepChunks * kChunkSize<T>;
  static constexpr int kPeriod = kGemmThreads / kStepRows;
  using XTile = Tile<T, kStepRows, kTileHeight / kChunkSize<T>>;
  using YTile = Tile<T, kStepRows, kWidth / kChunkSize<T>>;

  struct Shared {
    Sites<T, kGemmThreads, XTile::kChunks> x_sites;
    Sites<T, kGemmThreads, YTile::kChunks> y_sites;
    XTile x[kBuffers];
    YTile y[kBuffers];
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared);

  static TILECONV_DEVICE Sum<T> column_sum(YTile& tile, unsigned column) {
    Sum<T> sum = 0;
    TILECONV_UNROLL
    for (int row = 0; row < kStepRows; ++row) sum += widen(load_shared(tile.element(row, column)));
    return sum;
  }

  struct Place {
    Index first_channel, group, first_column, split;
  };

  static TILECONV_DEVICE Place locate(const Arguments& plan, Index block) {
    return {plan.channel_tiles.take_digit(block) * kWidth, plan.groups.take_digit(block),
            plan.column_tiles.take_digit(block) * kTileHeight, block};
  }

  static TILECONV_DEVICE void run(const Arguments& plan, Index block) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Place place = locate(plan, block);
    const PartialSums& sums = plan.sums;
    const Index first_step = place.split * sums.pieces_per_split;
    const Index steps_left = plan.steps - first_step;
    const unsigned thread = thread_index();
    const bool sums_bias = place.first_column == 0 && thread < kWidth;
    shared.x_sites.fill_columns(plan.x, place.group, place.first_column / kChunkSize<T>);
    shared.y_sites.fill_columns(plan.y, place.group, place.first_channel / kChunkSize<T>);

    Product<Traits, true> product;
    Sum<T> bias = 0;
    TileLoader<XTile> x_loader;
    TileLoader<YTile> y_loader;
    run_pipeline<kPeriod>(
        steps_left < sums.pieces_per_split ? steps_left : sums.pieces_per_split,
        [&](Index step) {
          shared.x_sites.fill_rows(plan.x, (first_step + step) * kStepRows);
          shared.y_sites.fill_rows(plan.y, (first_step + step) * kStepRows);
        },
        [&](Index step, unsigned buffer) {
          const unsigned first_row = static_cast<unsigned>(step) % kPeriod * kStepRows;
          x_loader.start(plan.x, shared.x_sites, first_row, 0, shared.x[buffer]);
          y_loader.start(plan.y, shared.y_sites, first_row, 0, shared.y[buffer]);
        },
        [&](unsigned buffer) {
          if (plan.x.chunks > 0) product.add(shared.x[buffer], shared.y[buffer]);
          if (sums_bias) bias += column_sum(shared.y[buffer], thread);
        },
        [&](unsigned buffer) {
          x_loader.finish(plan.x, shared.x[buffer]);
          y_loader.finish(plan.y, shared.y[buffer]);
        });

    const Index channels = plan.y.channels - place.first_channel;
    const Index columns = sums.bias_column - place.first_column;
    Sum<T>* const corner =
        static_cast<Sum<T>*>(sums.data) + (place.split - sums.first_split) * sums.split_pitch +
        (place.group * plan.y.channels + place.first_channel) * sums.row_pitch + place.first_column;
    product.for_my_pairs([&](unsigned column, unsigned channel, Sum<T> even, Sum<T> odd) {
      Sum<T>* target = advance(corner, channel * sums.row_pitch + column);
      store_global(target, even, column < columns && channel < channels);
      store_global(advance(target, sums.row_pitch), odd,
                   column < columns && channel + 1 < channels);
    });
    store_global(advance(corner, thread * sums.row_pitch + sums.bias_column), bias,
                 sums_bias && thread < channels);
  }
};

}  // namespace

PartialSums reduce_gemm(const Problem& problem, const void* x, const void* y,
                        const Options& options) {
  const GemmVariant variant = choose_gemm_variant(problem, options);
  const GemmReduction plan = plan_gemm_reduction(problem, variant.width, x, y);
  PartialSums sums;
  visit_gemm_variant(variant, [&]<class Traits>(Traits) {
    using Kernel = Reduce<Traits>;
    sums = launch_splits<Kernel>(plan, problem.dtype, Kernel::kMaxSharedBytes, options);
  });
  return sums;
}

}  // namespace tileconv::cuda
