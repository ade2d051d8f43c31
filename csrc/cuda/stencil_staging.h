// Moves a stencil's tiles between global and shared memory, and strips between tiles and registers.
#pragma once

#include <stdexcept>
#include <utility>

#include "cuda/chunks.h"
#include "cuda/stencil_plan.h"

namespace tileconv::cuda {

// How a tile lies in shared memory: kStrip columns for each thread, and kRows rows for each turn.
template <class T, bool kIsChannelsLast, int kThreadCount, int kStripLength, int kGapLength,
          int kRowCount>
struct TileLayout {
  using Element = T;
  static constexpr bool kChannelsLast = kIsChannelsLast;
  static constexpr int kThreads = kThreadCount;
  static constexpr int kStrip = kStripLength;
  static constexpr int kGap = kGapLength;
  static constexpr int kRows = kRowCount;
  static constexpr int kStepRows = kRows * kTurnsPerStep;
  static constexpr int kPerWord = sizeof(std::uint32_t) / sizeof(T);

  static constexpr int kGrain = kChannelsLast ? 2 * kChunkSize<T> : 1;

  // In bytes, from the start of a row. That of a column may also count from the start of a strip.
  static constexpr int column_offset(unsigned column) {
    return (column + column / kStrip * kGap) * kGrain * sizeof(T);
  }
  static constexpr int channel_offset(const StencilTile& tile, unsigned channel) {
    return channel / kGrain * tile.grain_bytes + channel % kGrain * sizeof(T);
  }
};

// A variant as types and constants.
template <Pass kPass, DType kDType, bool kChannelsLast, int kRows, int kColumns, int kStep>
struct StencilTraits {
  static constexpr StencilVariant variant() {
    return {kPass, kDType, kChannelsLast, kRows, kColumns, kStep};
  }
  using Arguments = StencilPlan;
  using Element = ElementType<kDType>;
  static constexpr int kHeight = kRows, kWidth = kColumns, kStride = kStep;
  static constexpr int kDepth = variant().depth();
  static constexpr int kChannels = variant().channels();
  static constexpr int kLanes = variant().grain() / kChannels;  // That share a strip of a grain.
  static constexpr int kLead = variant().lead();
  static constexpr int kWindow = variant().window();

  static constexpr int kThreads = variant().threads();
  // Large kernels keep their weights in registers, and have products enough to hide their latency.
  static constexpr int kResidentBlocks = (kHeight > 3 ? 256 : 512) / kThreads;
  static constexpr int kMaxSharedBytes = kStencilSharedBytes;

  // On a small map, the rows of padding would be a large part of a tall kernel's work.
  static constexpr bool kSkipsPadding = kDepth > 3;

  using Source = TileLayout<Element, kChannelsLast, kThreads, variant().source_strip(),
                            variant().gap(variant().source_strip()), variant().source_rows()>;
  using Other = TileLayout<Element, kChannelsLast, kThreads, variant().other_strip(),
                           variant().gap(variant().other_strip()), variant().other_rows()>;
};

// Calls `visitor` with the variant's StencilTraits. It compiles the weight gradients, or the rest.
template <bool kReduces, class Visitor>
void visit_stencil_variant(const StencilVariant& variant, Visitor visitor) {
  const auto visit = [&]<std::size_t kIndex>(std::integral_constant<std::size_t, kIndex>) {
    constexpr StencilVariant kOne = kStencilVariants[kIndex];
    if constexpr ((kOne.pass == Pass::weight_gradient) == kReduces) {
      using Traits = StencilTraits<kOne.pass, kOne.dtype, kOne.channels_last, kOne.height,
                                   kOne.width, kOne.stride>;
      if (variant == Traits::variant()) return visitor(Traits{}), true;
    }
    return false;
  };
  const auto visit_all = [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    return (visit(std::integral_constant<std::size_t, kIndices>{}) || ...);
  };
  if (!visit_all(std::make_index_sequence<kStencilVariants.size()>{})) {
    throw std::logic_error("tileconv: the planner chose a stencil that isn't compiled");
  }
}

// A block's work, and a thread's part in it.
struct Walk {
  int first_channel, channels;
  int first_strip;
  int first_turn, turns;  // Those that finish rows of results.
  int first_image, images;
  int split;
  int channel, strip;  // The thread's, within the tile.
};

template <class Traits>
TILECONV_DEVICE Walk take_walk(const StencilPlan& plan, Index block) {
  Walk walk;
  int rest = static_cast<int>(block);
  walk.first_channel = plan.channel_tiles.take_digit(rest) * plan.tile_channels;
  walk.channels = std::min(plan.tile_channels, plan.channels - walk.first_channel);
  walk.split = rest;
  walk.first_strip = plan.column_tiles.take_digit(rest) * plan.strips.value();
  walk.first_turn = plan.bands.take_digit(rest) * plan.band_turns;
  walk.turns = std::min(plan.band_turns, plan.turns - walk.first_turn);
  walk.first_image = rest * plan.block_images;
  walk.images = std::min(plan.block_images, plan.images - walk.first_image);
  constexpr int kLanes = Traits::kLanes;
  int grain = static_cast<int>(thread_index() / kLanes);
  walk.strip = plan.strips.take_digit(grain);
  walk.channel = (grain * kLanes + thread_index() % kLanes) * Traits::kChannels;
  return walk;
}

template <class Traits>
TILECONV_DEVICE bool has_strip(const StencilPlan& plan, const Walk& walk) {
  const int first =
      plan.other.first_column + (walk.first_strip + walk.strip) * Traits::Other::kStrip;
  return pinned<int>(walk.channel < walk.channels && first < plan.other.columns);
}

// The first of the turns that are staged together, counted from the start of the walk.
struct Step {
  int image, turn;
};

// A thread's pieces of a tile. Columns in the padding are never moved: in a tile that is read, they
// keep the zeros that it starts with.
template <class Layout>
class TileMover {
  using T = typename Layout::Element;

 public:
  // The walk's rows come `lag` turns late, and go on for `halo` turns more.
  TILECONV_DEVICE TileMover(const StencilTile& tile, const Walk& walk, int lag, int halo)
      : tile_(tile) {
    const int top = tile.first_row + walk.first_turn * Layout::kRows;
    const int first_row = std::max(top, 0);
    rows_ = std::max(std::min(tile.rows, top + (walk.turns + halo) * Layout::kRows) - first_row, 0);
    top_ = top - lag * Layout::kRows - first_row;

    int run = static_cast<int>(thread_index());
    const int element = tile.threads_across.take_digit(run) * tile.access;
    const bool along_channels = Layout::kChannelsLast || tile.along_channels;
    const int left = tile.first_column + walk.first_strip * Layout::kStrip;
    const int channel = along_channels ? element : run;
    const int column = std::max(left, 0) + (along_channels ? run : element);
    const int channels_left = walk.channels - channel;
    const int columns_left = std::min(tile.columns, left + tile.width) - column;
    const bool moves = run < tile.threads_down && channels_left > 0 && columns_left > 0;
    left_ = !moves ? 0 : (tile.hop_columns > 0 ? columns_left : channels_left);
    column_ = moves ? column - left : 0;
    global_ = advance(static_cast<char*>(const_cast<void*>(tile.data)),
                      walk.first_image * tile.image_bytes +
                          Index{walk.first_channel + channel} * tile.channel_bytes +
                          Index{first_row} * tile.row.global + Index{column} * tile.column_bytes);
    shared_ = shared_memory() + tile.at + Layout::channel_offset(tile, channel) +
              (Layout::kGap > 0 ? 0 : column_ * sizeof(T));
    global_ = pinned(global_);
    shared_ = pinned_shared(shared_);
    column_ = pinned(column_);
    left_ = pinned(left_);
    top_ = pinned(top_);
    rows_ = pinned(rows_);
  }

  // The turns that have a row inside the tensor, from the first to the one after the last.
  TILECONV_DEVICE int first_real_turn() const { return -top_ / Layout::kRows; }
  TILECONV_DEVICE int end_real_turn() const {
    return (rows_ - top_ + Layout::kRows - 1) / Layout::kRows;
  }

  // Starts the copies, of zeros for rows that aren't the walk's.
  TILECONV_DEVICE void load(const Step& step, int buffer) const { move<true>(step, buffer); }
  TILECONV_DEVICE void store(const Step& step) const { move<false>(step, 0); }

 private:
  template <bool kLoads>
  TILECONV_DEVICE void move(const Step& step, int buffer) const {
    if (left_ <= 0) return;
    const int top = top_ + step.turn * Layout::kRows;
    char* const global =
        advance(global_, Index{step.image} * tile_.next_image + Index{top} * tile_.row.global);
    move_pieces<kLoads>(global, shared_ + buffer * tile_.buffer_bytes, top);
  }

  template <bool kLoads, int kAccess = kChunkSize<T>>
  TILECONV_DEVICE void move_pieces(char* global, std::byte* shared, int top) const {
    if constexpr (kAccess > 1) {
      if (tile_.access < kAccess) return move_pieces<kLoads, kAccess / 2>(global, shared, top);
    }
    using Piece = Pack<T, kAccess>;
    int left = left_;
    int column = column_;
    TILECONV_NO_UNROLL
    do {
      std::byte* here = shared + (Layout::kGap > 0 ? Layout::column_offset(column) : 0);
      char* there = global;
      TILECONV_UNROLL
      for (int row = 0; row < Layout::kStepRows; ++row) {
        const bool exists = static_cast<unsigned>(top + row) < static_cast<unsigned>(rows_);
        if constexpr (kLoads) {
          copy_async(reinterpret_cast<Piece*>(here), reinterpret_cast<const T*>(there), exists);
        } else {
          store_global(reinterpret_cast<Piece*>(there), load_shared(reinterpret_cast<Piece*>(here)),
                       exists);
        }
        here += tile_.row.shared;
        there = advance(there, tile_.row.global);
      }
      global = advance(global, tile_.hop.global);
      if constexpr (!Layout::kChannelsLast) shared += tile_.hop.shared;
      column += tile_.hop_columns;
      left -= tile_.hop_columns + (Layout::kChannelsLast ? 0 : tile_.hop_channels);
    } while (left > 0);
  }

  const StencilTile& tile_;
  char* global_;  // Of the first piece, in the first row that exists.
  std::byte* shared_;
  int column_;  // In the tile.
  int left_;    // The channels or columns from the first piece on, whichever it hops along.
  int top_;     // The row of turn 0, counted from the first that exists.
  int rows_;
};

// Where a thread's strip starts in the first row of a tile's first buffer.
template <class Layout>
TILECONV_DEVICE std::byte* my_strip(const StencilTile& tile, const Walk& walk) {
  return pinned_shared(shared_memory() + tile.at + Layout::channel_offset(tile, walk.channel) +
                       Layout::column_offset(walk.strip * Layout::kStrip));
}

// The values of a thread's channels in kColumns columns, as [column][channel]. They move a column
// at a time in channels_last, and otherwise as whole chunks.
template <class Layout, int kColumns>
struct StripValues {
  using T = typename Layout::Element;
  using Words = Pack<std::uint32_t, Layout::kChannelsLast ? 2 / Layout::kPerWord : 4>;
  static constexpr int kPerAccess = sizeof(Words) / sizeof(T);
  static constexpr int kAccesses =
      Layout::kChannelsLast ? kColumns : static_cast<int>(ceil_div(kColumns, kPerAccess));
  float at[kAccesses * kPerAccess];

  TILECONV_DEVICE float& operator()(int column, int channel) {
    return at[Layout::kChannelsLast ? column * kPerAccess + channel : column];
  }

  TILECONV_DEVICE void load(std::byte* first) {
    TILECONV_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      const Words words = load_shared(address(first, i));
      TILECONV_UNROLL
      for (int j = 0; j < kPerAccess; j += Layout::kPerWord) {
        widen_word<T>(words.at[j / Layout::kPerWord], at + i * kPerAccess + j);
      }
    }
  }

  TILECONV_DEVICE void store(std::byte* first) const {
    TILECONV_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      Words words;
      TILECONV_UNROLL
      for (int j = 0; j < kPerAccess; j += Layout::kPerWord) {
        words.at[j / Layout::kPerWord] = narrow_word<T>(at + i * kPerAccess + j);
      }
      store_shared(address(first, i), words);
    }
  }

 private:
  static TILECONV_DEVICE Words* address(std::byte* first, int i) {
    return reinterpret_cast<Words*>(
        first + Layout::column_offset(Layout::kChannelsLast ? i : i * kPerAccess));
  }
};

// The main loop of all passes. `load(step, buffer)` starts a step's copies, which are on their way
// while `add(step, turns, buffer)` works on the step before. `finish(step)` sees all that it wrote.
template <class Traits, class Load, class Add, class Finish>
TILECONV_DEVICE void run_walk(const StencilPlan& plan, const Walk& walk, Load load, Add add,
                              Finish finish) {
  TILECONV_NO_UNROLL
  for (int at = static_cast<int>(thread_index()) * kChunkBytes; at < plan.input_bytes;
       at += Traits::kThreads * kChunkBytes) {
    store_shared(reinterpret_cast<Chunk<float>*>(shared_memory() + at), {});
  }
  barrier();
  const int turns = pinned(walk.turns + Traits::kDepth - 1);
  const int images = pinned(walk.images);
  Step step{0, -kTurnsPerStep};
  TILECONV_NO_UNROLL
  for (int buffer = 1; step.image < images; buffer ^= 1) {
    Step next{step.image, step.turn + kTurnsPerStep};
    if (next.turn >= turns) next = {step.image + 1, 0};
    if (next.image < images) load(next, buffer ^ 1);
    commit_copies();
    if (step.turn >= 0) {
      wait_copies<1>();
      barrier();
      add(step, std::min(turns - step.turn, int{kTurnsPerStep}), buffer);
      barrier();
      finish(step);
    }
    step = next;
  }
}

}  // namespace tileconv::cuda
