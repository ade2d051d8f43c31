// Partial sums of w = patches(x)^T * y, as an implicit GEMM, and of the bias gradient.
#include "cuda/gemm_tiles.h"
#include "cuda/launch.h"

namespace tileconv::cuda {
namespace {

template <class Traits>
struct Reduce : Traits {
  using Arguments = GemmReduction;
  using T = typename Traits::Element;
  using Traits::kWidth;
  using Tiles = ReduceTiles<T, kWidth>;
  using XTile = typename Tiles::XTile;
  using YTile = typename Tiles::YTile;
  static constexpr int kStepRows = Tiles::kStepRows;
  static constexpr int kPeriod = Tiles::kPeriod;

  struct Shared {
    Sites<T, kGemmThreads, XTile::kChunks> x_sites;
    Sites<T, kGemmThreads, YTile::kChunks> y_sites;
    Tiles tiles;
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared);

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
    const bool sums_bias = place.first_column == 0 && thread_index() < kWidth;
    shared.x_sites.fill_columns(plan.x, place.group, place.first_column / kChunkSize<T>);
    shared.y_sites.fill_columns(plan.y, place.group, place.first_channel / kChunkSize<T>);

    Product<Traits, XTile, YTile, true> product;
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
          x_loader.start(plan.x, shared.x_sites, first_row, 0, shared.tiles.x[buffer]);
          y_loader.start(plan.y, shared.y_sites, first_row, 0, shared.tiles.y[buffer]);
        },
        [&](unsigned buffer) {
          if (plan.x.chunks > 0) product.add(shared.tiles.x[buffer], shared.tiles.y[buffer]);
          if (sums_bias) bias += shared.tiles.sum_my_column(buffer);
        },
        [&](unsigned buffer) {
          x_loader.finish(plan.x, shared.tiles.x[buffer]);
          y_loader.finish(plan.y, shared.tiles.y[buffer]);
        });

    write_partial_sums(sums,
                       {place.split, place.group * plan.y.channels + place.first_channel,
                        plan.y.channels - place.first_channel, place.first_column},
                       product, bias, sums_bias);
  }
};

}  // namespace

PartialSums reduce_gemm(const Problem& problem, const void* x, const void* y,
                        const Options& options) {
  const GemmVariant variant = choose_gemm_variant(problem, options);
  const GemmReduction plan = plan_gemm_reduction(problem, variant.width, x, y);
  if (const auto masked = mask_gemm(plan, variant, options)) {
    return reduce_masked(*masked, variant, options);
  }
  PartialSums sums;
  visit_gemm_variant(variant, [&]<class Traits>(Traits) {
    using Kernel = Reduce<Traits>;
    sums = launch_splits<Kernel>(plan, problem.dtype, Kernel::kMaxSharedBytes, options);
  });
  return sums;
}

}  // namespace tileconv::cuda
