// y = patches(x) * weights + bias, as an implicit GEMM.
#include <vector>

#include "cuda/gemm_tiles.h"
#include "cuda/launch.h"

namespace tileconv::cuda {
namespace {

// Writes the weights as rows like those of patches(x), so that their tiles need only cp.async.
template <class T>
struct PackWeights {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMaxSharedBytes = 0;

  struct Arguments {
    Patches source;  // Each output channel's weights are the one patch of an image.
    Index group_stride;
    Divisor row_chunks, out_channels;
    Chunk<T>* target;
    Index chunks, blocks;
  };

  static Arguments describe(const Correlation& phase, const GemmCorrelation& plan) {
    const Problem& problem = phase.problem;
    Patches source = plan.x;
    source.data = phase.w;
    source.dilation = {1, 1, 1};
    source.strides = {.batch = problem.w.out, .channel = problem.w.in, .space = problem.w.tap};
    const Index chunks = plan.weight_bytes / kChunkBytes;
    return {source,
            problem.w.group,
            Divisor(plan.steps * kStepChunks),
            Divisor(problem.out_channels),
            static_cast<Chunk<T>*>(const_cast<void*>(plan.weights)),
            chunks,
            ceil_div(chunks, kThreads)};
  }

  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const Index chunk = block * kThreads + thread_index();
    if (chunk >= arguments.chunks) return;
    const Patches& source = arguments.source;
    Index rest = chunk;
    const Site site = column_site<T>(source, 0, arguments.row_chunks.take_digit(rest));
    const Index channel = arguments.out_channels.take_digit(rest);
    const Index row = rest * arguments.group_stride + channel * source.strides.batch;
    const T* first = advance(static_cast<const T*>(source.data), row + site.offset);
    store_global(arguments.target + chunk,
                 gather_chunk(first, source.strides.channel, site.channels).packed());
  }
};

template <class Traits>
struct Correlate : Traits {
  using Arguments = GemmCorrelation;
  using T = typename Traits::Element;
  using Traits::kWidth;
  using Tiles = CorrelateTiles<T, kWidth>;
  using PatchTile = typename Tiles::PatchTile;
  using WeightTile = typename Tiles::WeightTile;
  static constexpr int kPeriod = kGemmThreads / kStepChunks;

  struct Shared {
    Sites<T, kTileHeight, kGemmThreads> sites;
    Tiles tiles;
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared);

  static TILECONV_DEVICE void run(const Arguments& plan, Index block) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Index first_channel = plan.channel_tiles.take_digit(block) * kWidth;
    const Index group = plan.groups.take_digit(block);
    const Index first_row = block * kTileHeight;
    const Index channels_left = plan.y.channels - first_channel;
    const unsigned channels = channels_left < kWidth ? channels_left : kWidth;
    const Index channel_of_all = group * plan.y.channels + first_channel;
    const Index row_length = plan.steps * kStepChunks * kChunkSize<T>;
    const T* weights = advance(static_cast<const T*>(plan.weights), channel_of_all * row_length);

    shared.tiles.load_bias(plan.bias, channel_of_all, channels);
    shared.sites.fill_rows(plan.x, first_row);

    Product<Traits, PatchTile, WeightTile, false> product;
    TileLoader<PatchTile> loader;
    run_pipeline<kPeriod>(
        plan.steps,
        [&](Index step) { shared.sites.fill_columns(plan.x, group, step * kStepChunks); },
        [&](Index step, unsigned buffer) {
          auto& tiles = shared.tiles.buffers[buffer];
          const unsigned first_chunk = static_cast<unsigned>(step) % kPeriod * kStepChunks;
          loader.start(plan.x, shared.sites, 0, first_chunk, tiles.patches);
          WeightTile::template for_my_chunks<true>([&](int, unsigned row, unsigned chunk) {
            const bool exists = row < channels;
            const Index column = (step * kStepChunks + chunk) * kChunkSize<T>;
            copy_async(&tiles.weights.at[row][chunk],
                       weights + (exists ? row : 0) * row_length + column, exists);
          });
        },
        [&](unsigned buffer) {
          product.add(shared.tiles.buffers[buffer].patches, shared.tiles.buffers[buffer].weights);
        },
        [&](unsigned buffer) { loader.finish(plan.x, shared.tiles.buffers[buffer].patches); });

    barrier();
    shared.sites.fill_rows(plan.y, first_row);
    shared.sites.fill_columns(plan.y, group, first_channel / kChunkSize<T>);
    shared.tiles.write_result(product);
    barrier();
    store_tile(plan.y, shared.sites, shared.tiles.result);
  }
};

template <class T>
void pack_weights(std::span<const Correlation> phases, std::span<const GemmCorrelation> plans,
                  const Options& options) {
  std::vector<typename PackWeights<T>::Arguments> arguments;
  for (std::size_t i = 0; i < phases.size(); ++i) {
    arguments.push_back(PackWeights<T>::describe(phases[i], plans[i]));
  }
  launch_phases<PackWeights<T>>(arguments, 0, options);
}

}  // namespace

void correlate_gemm(std::span<const Correlation> phases, const Options& options) {
  const GemmVariant variant = choose_gemm_variant(phases[0].problem, options);
  std::vector<GemmCorrelation> plans;
  Index bytes = 0;
  for (const Correlation& phase : phases) {
    plans.push_back(plan_gemm_correlation(phase.problem, variant.width, phase.x, phase.y));
    plans.back().bias = phase.bias;
    bytes += plans.back().weight_bytes;
  }
  auto* scratch = static_cast<std::byte*>(options.allocate(bytes));
  for (GemmCorrelation& plan : plans) {
    plan.weights = scratch;
    scratch += plan.weight_bytes;
  }
  visit_element_type(variant.dtype, [&]<class T>(T) { pack_weights<T>(phases, plans, options); });
  std::vector<MaskedCorrelation> masked;
  for (const GemmCorrelation& plan : plans) {
    if (const auto one = mask_gemm(plan, variant, options)) masked.push_back(*one);
  }
  if (masked.size() == plans.size()) return correlate_masked(masked, variant, options);
  visit_gemm_variant(variant, [&]<class Traits>(Traits) {
    using Kernel = Correlate<Traits>;
    launch_phases<Kernel>(plans, Kernel::kMaxSharedBytes, options);
  });
}

}  // namespace tileconv::cuda
