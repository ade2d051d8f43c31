// The stencils' weight gradient: a thread keeps a sum for each tap, and its last rows of y.
//
// Where y doesn't exist it counts as zero, which would spread a NaN or an infinity in x to taps
// that never meet it. So a sum that turns out NaN is made again, by a plain loop.
#include "cuda/launch.h"
#include "cuda/stencil_staging.h"

namespace tileconv::cuda {
namespace {

template <class Traits>
struct ReduceStencil : Traits {
  using T = typename Traits::Element;
  using X = typename Traits::Source;
  using Y = typename Traits::Other;
  using Traits::kChannels, Traits::kDepth, Traits::kHeight, Traits::kStride, Traits::kWidth;
  static_assert(kTurnsPerStep % 2 == 0);
  static constexpr int kTaps = kHeight * kWidth;
  static constexpr int kPitch = exchange_pitch(Traits::variant());

  using Sums = float[kTaps + 1][kChannels];  // The last are the bias's.

  using HeldRows = StripValues<Y, Y::kStrip>[kDepth];  // The newest first.

  static TILECONV_DEVICE void add_turn(Sums& sums, HeldRows& held, const StencilTile& tile,
                                       std::byte* inputs) {
    TILECONV_UNROLL
    for (int source = 0; source < X::kRows; ++source) {
      StripValues<X, Traits::kLead + Traits::kWindow> window;
      window.load(inputs + source * tile.row.shared);
      TILECONV_UNROLL
      for (int i = source; i < kHeight; i += X::kRows) {
        TILECONV_UNROLL
        for (int column = 0; column < Y::kStrip; ++column) {
          TILECONV_UNROLL
          for (int j = 0; j < kWidth; ++j) {
            TILECONV_UNROLL
            for (int c = 0; c < kChannels; ++c) {
              sums[i * kWidth + j][c] +=
                  held[i / X::kRows](column, c) * window(Traits::kLead + column * kStride + j, c);
            }
          }
        }
      }
    }
  }

  static TILECONV_DEVICE float read(const StencilTile& tile, int image, int channel, int row,
                                    int column) {
    const char* place =
        advance(static_cast<const char*>(tile.data),
                image * tile.image_bytes + Index{channel} * tile.channel_bytes +
                    Index{row} * tile.row.global + Index{column} * tile.column_bytes);
    const bool inside = row >= 0 && row < tile.rows && column >= 0 && column < tile.columns;
    return widen(load_global(reinterpret_cast<const T*>(place), inside));
  }

  // One tap's sum over the block's walk, of the terms that exist.
  static TILECONV_DEVICE float sum_plainly(const StencilPlan& plan, const Walk& walk, int channel,
                                           int tap) {
    const int top = plan.source.first_row + tap / kWidth;
    const int left = plan.source.first_column + Traits::kLead + tap % kWidth;
    const int first = walk.first_strip * Y::kStrip;
    const int end = std::min(plan.other.columns, first + plan.strips.value() * Y::kStrip);
    float total = 0;
    TILECONV_NO_UNROLL
    for (int image = walk.first_image; image < walk.first_image + walk.images; ++image) {
      TILECONV_NO_UNROLL
      for (int row = walk.first_turn; row < walk.first_turn + walk.turns; ++row) {
        float sum = 0;
        TILECONV_NO_UNROLL
        for (int column = first; column < end; ++column) {
          sum += read(plan.other, image, channel, row, column) *
                 read(plan.source, image, channel, top + row * X::kRows, left + column * kStride);
        }
        total += sum;
      }
    }
    return total;
  }

  // Adds up each channel's strips, in their order.
  static TILECONV_DEVICE void write_split(const Sums& sums, const StencilPlan& plan,
                                          const Walk& walk) {
    float* const exchange = reinterpret_cast<float*>(shared_memory());
    TILECONV_UNROLL
    for (int i = 0; i < (kTaps + 1) * kChannels; ++i) {
      float sum = sums[i / kChannels][i % kChannels];
      // The padding may be skipped only if y is finite, and so the bias's sum.
      if (Traits::kSkipsPadding && i < kTaps * kChannels) sum += 0 * sums[kTaps][i % kChannels];
      store_shared(exchange + i * kPitch + thread_index(), sum);
    }
    barrier();
    float* const split = static_cast<float*>(plan.sums.data) +
                         (walk.split - plan.sums.first_split) * plan.sums.split_pitch +
                         walk.first_channel * plan.sums.row_pitch;
    const unsigned count = walk.channels * (kTaps + 1);
    TILECONV_NO_UNROLL
    for (unsigned i = thread_index(); i < count; i += Traits::kThreads) {
      const unsigned channel = i / (kTaps + 1);
      const unsigned tap = i % (kTaps + 1);
      const float* part = exchange + (tap * kChannels + channel % kChannels) * kPitch +
                          channel / X::kGrain * plan.strips.value() * Traits::kLanes +
                          channel % X::kGrain / kChannels;
      float sum = 0;
      TILECONV_NO_UNROLL
      for (int strip = 0; strip < plan.strips.value(); ++strip, part += Traits::kLanes) {
        sum += load_shared(part);
      }
      if (sum != sum && tap < kTaps)
        sum = sum_plainly(plan, walk, walk.first_channel + channel, tap);
      store_global(split + (channel * static_cast<unsigned>(plan.sums.row_pitch) + tap), sum);
    }
  }

  static TILECONV_DEVICE void run(const StencilPlan& plan, Index block) {
    const Walk walk = take_walk<Traits>(plan, block);
    const TileMover<X> x(plan.source, walk, 0, kDepth - 1);
    const TileMover<Y> y(plan.other, walk, 0, 0);
    std::byte* const my_x = my_strip<X>(plan.source, walk);
    std::byte* const my_y = my_strip<Y>(plan.other, walk);
    Sums sums = {};
    HeldRows held = {};
    const bool works = has_strip<Traits>(plan, walk);
    const auto load = [&](const Step& step, int buffer) {
      x.load(step, buffer);
      y.load(step, buffer);
    };
    const auto add = [&](const Step& step, int turns, int buffer) {
      if (!works) return;
      std::byte* inputs = my_x + buffer * plan.source.buffer_bytes;
      std::byte* outputs = my_y + buffer * plan.other.buffer_bytes;
      int turn = step.turn;
      TILECONV_NO_UNROLL
      do {
        // Two turns at once halve the moves of held rows. One past the end finds only zeros.
        TILECONV_UNROLL
        for (int twice = 0; twice < 2; ++twice, ++turn) {
          TILECONV_UNROLL
          for (int age = kDepth - 1; age > 0; --age) held[age] = held[age - 1];
          held[0].load(outputs);
          TILECONV_UNROLL
          for (int i = 0; i < Y::kStrip * kChannels; ++i)
            sums[kTaps][i % kChannels] += held[0].at[i];
          if (!Traits::kSkipsPadding || (turn >= x.first_real_turn() && turn < x.end_real_turn())) {
            add_turn(sums, held, plan.source, inputs);
          }
          inputs += X::kRows * plan.source.row.shared;
          outputs += plan.other.row.shared;
        }
      } while (turn < step.turn + turns);
    };
    run_walk<Traits>(plan, walk, load, add, [](const Step&) {});
    write_split(sums, plan, walk);
  }
};

}  // namespace

PartialSums reduce_stencil(const StencilPlan& plan, const Options& options) {
  PartialSums sums;
  visit_stencil_variant<true>(plan.variant, [&]<class Traits>(Traits) {
    sums =
        launch_splits<ReduceStencil<Traits>>(plan, plan.variant.dtype, plan.shared_bytes, options);
  });
  return sums;
}

}  // namespace tileconv::cuda
