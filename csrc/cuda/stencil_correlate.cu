// The stencils' forward pass and input gradient: a thread keeps the weights and its open rows.
#include "cuda/launch.h"
#include "cuda/stencil_staging.h"

namespace tileconv::cuda {
namespace {

template <class Traits>
struct CorrelateStencil : Traits {
  using T = typename Traits::Element;
  using Source = typename Traits::Source;
  using Result = typename Traits::Other;
  using Traits::kChannels, Traits::kDepth, Traits::kHeight, Traits::kStride, Traits::kWidth;
  static constexpr bool kTransposes = Traits::variant().transposes();
  static constexpr int kUsualPad = Traits::variant().usual_pad();
  static constexpr int kReachBack = Traits::variant().reach_back();
  // The rows of results that a turn adds to, the oldest first. It finishes Result::kRows of them.
  static constexpr int kOpenRows = kTransposes ? kHeight : kDepth;

  using Row = StripValues<Result, Result::kStrip>;

  struct Weights {
    float at[kHeight][kWidth][kChannels];
    float bias[kChannels];
    bool finite;  // Only then do products with the padding change nothing.
  };

  // The tap that joins a turn's source row to an open row, and a column of the window to one of
  // the strip. It may lie outside the kernel.
  static constexpr int tap_row(int source, int open) {
    return kTransposes ? open : (kDepth - 1 - open) * Source::kRows + source;
  }
  static constexpr int tap_column(int source, int result) {
    return kTransposes ? result + kUsualPad - (source - kReachBack) * kStride
                       : source - result * kStride;
  }

  static TILECONV_DEVICE Weights load_weights(const StencilPlan& plan, const Walk& walk) {
    Weights weights;
    float zero = 0;
    TILECONV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      const Index channel = walk.first_channel + std::min(walk.channel + c, walk.channels - 1);
      const T* bias = advance(static_cast<const T*>(plan.bias), channel);
      weights.bias[c] = widen(load_global(bias, plan.bias != nullptr));
      const T* row =
          advance(static_cast<const T*>(plan.w), plan.first_tap + channel * plan.w_channel);
      TILECONV_UNROLL
      for (int i = 0; i < kHeight; ++i, row = advance(row, plan.w_row)) {
        TILECONV_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          weights.at[i][j][c] = widen(load_global(advance(row, j * plan.w_column)));
          zero += 0 * weights.at[i][j][c];
        }
      }
    }
    weights.finite = zero == 0;
    return weights;
  }

  // Drops the finished rows, and opens as many.
  static TILECONV_DEVICE void shift(Row (&rows)[kOpenRows], const Weights& weights) {
    TILECONV_UNROLL
    for (int open = 0; open < kOpenRows; ++open) {
      if (open + Result::kRows < kOpenRows) {
        rows[open] = rows[open + Result::kRows];
        continue;
      }
      TILECONV_UNROLL
      for (int i = 0; i < Result::kStrip * kChannels; ++i) {
        rows[open].at[i] = weights.bias[i % kChannels];
      }
    }
  }

  static TILECONV_DEVICE void add_turn(Row (&rows)[kOpenRows], const Weights& weights,
                                       const StencilTile& tile, std::byte* inputs) {
    TILECONV_UNROLL
    for (int source = 0; source < Source::kRows; ++source) {
      StripValues<Source, Traits::kLead + Traits::kWindow> window;
      window.load(inputs + source * tile.row.shared);
      TILECONV_UNROLL
      for (int open = 0; open < kOpenRows; ++open) {
        const int i = tap_row(source, open);
        if (i >= kHeight) continue;
        TILECONV_UNROLL
        for (int column = 0; column < Traits::kWindow; ++column) {
          TILECONV_UNROLL
          for (int result = 0; result < Result::kStrip; ++result) {
            const int j = tap_column(column, result);
            if (j < 0 || j >= kWidth) continue;
            TILECONV_UNROLL
            for (int c = 0; c < kChannels; ++c) {
              rows[open](result, c) += weights.at[i][j][c] * window(Traits::kLead + column, c);
            }
          }
        }
      }
    }
  }

  static TILECONV_DEVICE void run(const StencilPlan& plan, Index block) {
    const Walk walk = take_walk<Traits>(plan, block);
    const bool works = has_strip<Traits>(plan, walk);
    const Weights weights = load_weights(plan, walk);
    const TileMover<Source> source(plan.source, walk, 0, kDepth - 1);
    // The rows that a band's first turns finish were opened before it. They are never stored.
    const TileMover<Result> result(plan.other, walk, kDepth - 1, 0);
    std::byte* const my_inputs = my_strip<Source>(plan.source, walk);
    std::byte* const my_results = my_strip<Result>(plan.other, walk);
    const int first_busy = pinned(weights.finite ? source.first_real_turn() : 0);
    const int end_busy = pinned(weights.finite ? source.end_real_turn() : walk.turns + kDepth);
    Row rows[kOpenRows] = {};
    const auto add = [&](const Step& step, int turns, int buffer) {
      if (!works) return;
      std::byte* inputs = my_inputs + buffer * plan.source.buffer_bytes;
      std::byte* results = my_results;
      int turn = step.turn;
      const int end = turn + turns;
      const auto take_turn = [&](bool busy) {
        shift(rows, weights);
        if (busy) add_turn(rows, weights, plan.source, inputs);
        TILECONV_UNROLL
        for (int i = 0; i < Result::kRows; ++i, results += plan.other.row.shared) {
          rows[i].store(results);
        }
        inputs += Source::kRows * plan.source.row.shared;
        ++turn;
      };
      // Busy turns have a loop to themselves: a row's first product then shifts it for nothing.
      TILECONV_NO_UNROLL
      do {
        if constexpr (Traits::kSkipsPadding) {
          TILECONV_NO_UNROLL
          while (turn < end && (turn < first_busy || turn >= end_busy)) take_turn(false);
          TILECONV_NO_UNROLL
          while (turn < std::min(end, end_busy)) take_turn(true);
        } else {
          take_turn(true);
        }
      } while (turn < end);
    };
    run_walk<Traits>(
        plan, walk, [&](const Step& step, int buffer) { source.load(step, buffer); }, add,
        [&](const Step& step) { result.store(step); });
  }
};

}  // namespace

void correlate_stencil(const StencilPlan& plan, const Options& options) {
  visit_stencil_variant<false>(plan.variant, [&]<class Traits>(Traits) {
    launch<CorrelateStencil<Traits>>(plan, plan.blocks, plan.shared_bytes, options);
  });
}

}  // namespace tileconv::cuda
