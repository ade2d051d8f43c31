#include "cuda/stencil_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace tileconv::cuda {
namespace {

// Sums of a few such counts, or of such offsets within a tile, still fit an int.
constexpr Index kMaxCount = Index{1} << 28;
constexpr Index kMaxOffset = Index{1} << 27;  // In elements.

// One tensor, as images of rows.
struct Map {
  const void* data;
  Index image_stride, channel_stride, row_stride, column_stride;
  Index rows, columns;
  Index first_row = 0, first_column = 0;
};

// The whole pass in the terms of the header.
struct Geometry {
  StencilVariant variant;
  Map source, other;
  Index channels, images, turns = 0, strips = 0;
  bool reverses_taps = false;
};

bool is_single(const Axis& axis) {
  return axis.input == 1 && axis.output == 1 && axis.kernel == 1 && axis.pad == 0;
}

bool is_countable(const Axis& axis) {
  return std::min(axis.input, axis.output) > 0 && (axis.dilation == 1 || axis.kernel == 1) &&
         std::max({axis.input, axis.output, axis.kernel, axis.stride, std::abs(axis.pad)}) <=
             kMaxCount;
}

std::optional<StencilVariant> choose_variant(const Problem& problem, Pass pass) {
  const auto& [depth, height, width] = problem.axes;
  if (problem.in_channels != 1 || problem.out_channels != 1 || problem.batch == 0 ||
      std::max(problem.batch, problem.groups) > kMaxCount || !is_single(depth) ||
      !is_countable(height) || !is_countable(width)) {
    return std::nullopt;
  }
  const StencilVariant variant{
      pass == Pass::input_gradient && width.stride == 1 ? Pass::forward : pass,
      problem.dtype,
      problem.x.channel == 1 && problem.y.channel == 1 && problem.groups > 1,
      static_cast<int>(height.kernel),
      static_cast<int>(width.kernel),
      static_cast<int>(width.stride)};
  if (!is_single(height) && height.stride != variant.row_stride()) return std::nullopt;
  if (std::ranges::find(kStencilVariants, variant) == kStencilVariants.end()) return std::nullopt;
  return variant;
}

Geometry lay_out(const Problem& problem, Pass pass, const StencilVariant& variant, const void* x,
                 const void* y) {
  const Axis& height = problem.axes[1];
  const Axis& width = problem.axes[2];
  const bool is_1d = is_single(height);
  const auto map = [&](const void* data, const ActivationStrides& strides, Index Axis::* length) {
    const Index rows = is_1d ? problem.batch : height.*length;
    const Index row_stride = is_1d ? strides.batch : strides.space[1];
    // A stride that is never taken may be of any size.
    return Map{data,
               is_1d || problem.batch == 1 ? 0 : strides.batch,
               problem.groups == 1 ? 0 : strides.channel,
               rows == 1 ? 0 : row_stride,
               width.*length == 1 ? 1 : strides.space[2],
               rows,
               width.*length};
  };
  Geometry whole{variant, map(x, problem.x, &Axis::input), map(y, problem.y, &Axis::output),
                 problem.groups, is_1d ? 1 : problem.batch};
  Map& source = whole.source;
  Map& other = whole.other;
  if (pass == Pass::input_gradient) std::swap(source, other);
  const Index lag = variant.depth() - 1;
  if (variant.transposes()) {
    // The results start a little early where the padding leaves another remainder than usual.
    const Index turn = floor_div(height.pad, variant.row_stride());
    const Index column = floor_div(width.pad - variant.usual_pad(), variant.stride);
    other.first_row = turn * variant.row_stride() - height.pad;
    other.first_column = column * variant.stride + variant.usual_pad() - width.pad;
    source.first_row = turn - lag;
    source.first_column = column - variant.reach_back();
  } else {
    whole.reverses_taps = pass == Pass::input_gradient;
    source.first_row = whole.reverses_taps ? height.pad + 1 - height.kernel : -height.pad;
    source.first_column = whole.reverses_taps ? width.pad + 1 - width.kernel : -width.pad;
  }
  source.first_column -= variant.lead();
  whole.turns = ceil_div(other.rows - other.first_row, variant.other_rows());
  whole.strips = ceil_div(other.columns - other.first_column, variant.other_strip());
  return whole;
}

// The free choices.
struct Shape {
  Index channels, strips;
};

int to_int(Index value) { return static_cast<int>(value); }

// Whether `count` steps stay within kMaxOffset.
bool is_near(Index stride, Index count) { return std::abs(stride) <= kMaxOffset / count; }

// The most elements, up to a chunk, that divide every offset at which a run starts or ends.
int widest_piece(const Geometry& whole, const Shape& shape, const Map& map, Index column_step) {
  const StencilVariant& variant = whole.variant;
  if (!variant.channels_last && map.column_stride != 1) return 1;
  Index steps =
      static_cast<Index>(reinterpret_cast<std::uintptr_t>(map.data)) / element_bytes(variant.dtype);
  steps |= chunk_size(variant.dtype) | map.image_stride | map.row_stride;
  steps |= variant.channels_last
               ? whole.channels | shape.channels | (map.columns == 1 ? 0 : map.column_stride)
               : map.columns | map.first_column | column_step | map.channel_stride;
  return 1 << std::countr_zero(static_cast<std::uint64_t>(steps));
}

// A tile's sizes, which follow from a shape.
struct Sizes {
  Index width, grain_bytes, row_bytes, buffer_bytes;
  bool along_channels;
  int access;
  Index pieces, runs;  // The most that exist.
};

Sizes size_tile(const Geometry& whole, const Shape& shape, bool is_source) {
  const StencilVariant& variant = whole.variant;
  const Map& map = is_source ? whole.source : whole.other;
  const Index strip = is_source ? variant.source_strip() : variant.other_strip();
  Sizes sizes{.width = shape.strips * strip};
  if (is_source) sizes.width += variant.lead() + variant.window() - strip;
  if (!variant.channels_last) sizes.width = round_up(sizes.width, chunk_size(variant.dtype));
  const Index gaps = (sizes.width - 1) / strip * variant.gap(to_int(strip));
  Index slots = sizes.width + gaps;
  // Four columns fill the banks. The first strip of a grain then follows on the last one before it.
  if (variant.channels_last) slots += (shape.strips * (strip + 1) - slots) & 3;
  sizes.grain_bytes = slots * variant.grain() * element_bytes(variant.dtype);
  sizes.row_bytes = shape.channels / variant.grain() * sizes.grain_bytes;
  sizes.buffer_bytes =
      sizes.row_bytes * kTurnsPerStep * (is_source ? variant.source_rows() : variant.other_rows());
  sizes.along_channels =
      variant.channels_last || (map.channel_stride == 1 && map.column_stride != 1);
  sizes.access = widest_piece(whole, shape, map, shape.strips * strip);
  const Index channels = std::min(shape.channels, whole.channels);
  const Index columns = std::min(sizes.width, map.columns);
  sizes.pieces = (sizes.along_channels ? channels : columns) / sizes.access;
  sizes.runs = sizes.along_channels ? columns : channels;
  return sizes;
}

// The threads that move a tile. Either the pieces of a run or the runs are no more than they.
struct Rectangle {
  Index across, down, hops;
  bool hops_down;
};

Rectangle arrange_threads(const Sizes& sizes, const StencilVariant& variant) {
  const Index threads = variant.threads();
  constexpr Index kFewestAcross = 8;  // Fewer would waste most of their sectors.
  const Index across = threads / sizes.runs;
  const Index down = threads / sizes.pieces;
  if (down == 0 || (!variant.channels_last && across >= kFewestAcross &&
                    ceil_div(sizes.pieces, across) < ceil_div(sizes.runs, down))) {
    return {across, sizes.runs, ceil_div(sizes.pieces, across), false};
  }
  return {sizes.pieces, down, ceil_div(sizes.runs, down), true};
}

// Nothing if an offset within the tile is too large.
std::optional<StencilTile> describe_tile(const Geometry& whole, const Shape& shape,
                                         bool is_source) {
  const StencilVariant& variant = whole.variant;
  const Map& map = is_source ? whole.source : whole.other;
  const Sizes sizes = size_tile(whole, shape, is_source);
  if (!is_near(map.channel_stride, shape.channels) || !is_near(map.column_stride, sizes.width) ||
      !is_near(map.row_stride, 1)) {
    return std::nullopt;
  }
  const Index size = element_bytes(variant.dtype);
  const Rectangle threads = arrange_threads(sizes, variant);
  StencilTile tile{.data = map.data,
                   .image_bytes = map.image_stride * size,
                   .next_image = is_near(map.image_stride, 1) ? to_int(map.image_stride * size) : 0,
                   .row = {to_int(map.row_stride * size), to_int(sizes.row_bytes)},
                   .channel_bytes = to_int(map.channel_stride * size),
                   .column_bytes = to_int(map.column_stride * size),
                   .grain_bytes = to_int(sizes.grain_bytes),
                   .rows = to_int(map.rows),
                   .columns = to_int(map.columns),
                   .first_row = to_int(map.first_row),
                   .first_column = to_int(map.first_column),
                   .width = to_int(sizes.width),
                   .buffer_bytes = to_int(sizes.buffer_bytes),
                   .along_channels = sizes.along_channels,
                   .access = sizes.access,
                   .threads_across = IntDivisor(to_int(threads.across)),
                   .threads_down = to_int(threads.down)};
  const Index hop = threads.hops_down ? std::min(threads.down, sizes.runs)
                                      : std::min(threads.across, sizes.pieces) * sizes.access;
  (threads.hops_down == sizes.along_channels ? tile.hop_columns : tile.hop_channels) = to_int(hop);
  const bool has_gaps = variant.gap(is_source ? variant.source_strip() : variant.other_strip()) > 0;
  tile.hop = {
      tile.hop_channels * tile.channel_bytes + tile.hop_columns * tile.column_bytes,
      tile.hop_channels * tile.grain_bytes + (has_gaps ? 0 : tile.hop_columns * to_int(size))};
  return tile;
}

// What is read has two buffers: one fills while the other is used.
int count_other_buffers(const StencilVariant& variant) {
  return variant.pass == Pass::weight_gradient ? 2 : 1;
}

// Lane-instructions for one turn of a block that has `live` of the shape's channels and strips,
// with memory's time counted in the same coin.
Index estimate_block(const Geometry& whole, const Shape& shape, const Shape& live) {
  constexpr Index kPerTurn = 40, kPerStep = 128, kPerPiece = 6;
  constexpr Index kBurstBytes = 64;  // DRAM moves this much, however little of it is wanted.
  const StencilVariant& variant = whole.variant;
  const Index products = variant.height * variant.width * variant.strip() * variant.channels();
  const Index lanes = round_up(shape.strips * live.channels / variant.channels(), kWarpSize);
  Index cost = lanes * (products + kPerTurn) + variant.threads() * kPerStep / kTurnsPerStep;
  for (const bool is_source : {true, false}) {
    const Sizes sizes = size_tile(whole, live, is_source);
    const Index bytes = sizes.pieces * sizes.access * element_bytes(variant.dtype);
    cost += (is_source ? variant.source_rows() : variant.other_rows()) *
            (round_up(sizes.pieces * sizes.runs, kWarpSize) * kPerPiece +
             sizes.runs * std::max(bytes, kBurstBytes));
  }
  return cost;
}

double estimate_cost(const Geometry& whole, const Shape& shape) {
  // The size of the full pieces and their count, and then the same for the rest.
  const auto cut = [](Index total, Index piece) {
    return std::array{std::pair{piece, total / piece}, std::pair{total % piece, Index{1}}};
  };
  double cost = 0;
  const Index all_channels = round_up(whole.channels, whole.variant.grain());
  for (const auto& [channels, down] : cut(all_channels, shape.channels)) {
    for (const auto& [strips, across] : cut(whole.strips, shape.strips)) {
      if (channels == 0 || strips == 0) continue;
      cost += static_cast<double>(estimate_block(whole, shape, {channels, strips})) *
              static_cast<double>(down * across);
    }
  }
  return cost;
}

// Some even cuts of the strips, each with as many channels as the threads and shared memory hold,
// or with an even cut of those. This runs on every call.
Shape choose_shape(Geometry whole) {
  whole.source.data = whole.other.data = nullptr;
  const StencilVariant& variant = whole.variant;
  const Index grain = variant.grain();
  const Index grains = ceil_div(whole.channels, grain);
  const Index seats = variant.threads() * variant.channels() / grain;
  Shape best{};
  double best_cost = 0;
  for (Index most = seats; most > 0;) {
    const Index strips = even_piece(whole.strips, most);
    const Index grain_bytes =
        2 * size_tile(whole, {grain, strips}, true).buffer_bytes +
        count_other_buffers(variant) * size_tile(whole, {grain, strips}, false).buffer_bytes;
    // With no more channels than threads, those can span the channels to move them.
    const Index room = std::min(
        {grains, seats / strips, variant.threads() / grain, kStencilSharedBytes / grain_bytes});
    for (const Index count : {even_piece(grains, room), room}) {
      const Shape shape{count * grain, strips};
      const double cost = estimate_cost(whole, shape);
      if (best.strips > 0 && cost >= best_cost) continue;
      best = shape;
      best_cost = cost;
    }
    most = strips * 7 / 8;
  }
  return best;
}

// A long walk pays for loading the weights, or for adding up their gradients, and a band repeats
// the turns of its halo. So walks are cut only until there are blocks enough.
void cut_walks(const Geometry& whole, Index tiles, StencilPlan& plan) {
  const Index shortest = kTurnsPerStep * std::max(2, whole.variant.depth() - 1);
  const Index longest = whole.variant.pass == Pass::weight_gradient ? 128 : 64;
  const Index turns =
      std::clamp(whole.images * whole.turns / ceil_div(kBusyBlocks, tiles), shortest, longest);
  plan.band_turns = to_int(ceil_div(whole.turns, std::max<Index>(1, whole.turns / turns)));
  const bool near = is_near(whole.source.image_stride, 1) && is_near(whole.other.image_stride, 1);
  const Index images = near ? std::max<Index>(1, (turns + whole.turns / 2) / whole.turns) : 1;
  plan.block_images = to_int(even_piece(whole.images, images));
}

}  // namespace

std::optional<StencilPlan> plan_stencil(const Problem& problem, Pass pass, const void* x,
                                        const void* y) {
  const std::optional<StencilVariant> variant = choose_variant(problem, pass);
  if (!variant) return std::nullopt;
  const Geometry whole = lay_out(problem, pass, *variant, x, y);
  const Shape shape = choose_shape(whole);
  const std::optional<StencilTile> source = describe_tile(whole, shape, true);
  const std::optional<StencilTile> other = describe_tile(whole, shape, false);
  const Index w_channel = problem.groups == 1 ? 0 : problem.w.group;
  const Index w_row = variant->height == 1 ? 0 : problem.w.tap[1];
  const Index w_column = problem.w.tap[2];
  if (!source || !other || !is_near(w_channel, 1) || !is_near(w_row, variant->height) ||
      !is_near(w_column, variant->width)) {
    return std::nullopt;
  }
  StencilPlan plan{*variant, *source, *other};
  const int direction = whole.reverses_taps ? -1 : 1;
  if (whole.reverses_taps) {
    plan.first_tap = (variant->height - 1) * w_row + (variant->width - 1) * w_column;
  }
  plan.w_channel = to_int(w_channel);
  plan.w_row = direction * to_int(w_row);
  plan.w_column = direction * to_int(w_column);

  plan.channels = to_int(whole.channels);
  plan.images = to_int(whole.images);
  plan.turns = to_int(whole.turns);
  plan.tile_channels = to_int(shape.channels);
  plan.strips = IntDivisor(to_int(shape.strips));
  plan.channel_tiles = IntDivisor(to_int(ceil_div(whole.channels, shape.channels)));
  plan.column_tiles = IntDivisor(to_int(ceil_div(whole.strips, shape.strips)));
  const Index tiles = Index{plan.channel_tiles.value()} * plan.column_tiles.value();
  cut_walks(whole, tiles, plan);
  plan.bands = IntDivisor(to_int(ceil_div(whole.turns, plan.band_turns)));
  const Index walks = plan.bands.value() * ceil_div(whole.images, plan.block_images);
  if (tiles > kMaxCount / walks) return std::nullopt;
  plan.blocks = tiles * walks;

  plan.other.at = 2 * plan.source.buffer_bytes;
  plan.input_bytes = plan.other.at;
  plan.shared_bytes = plan.other.at + count_other_buffers(*variant) * plan.other.buffer_bytes;
  if (pass == Pass::weight_gradient) {
    const Index sums = (problem.taps() + 1) * variant->channels() * exchange_pitch(*variant);
    plan.input_bytes = plan.shared_bytes;
    plan.shared_bytes = std::max(plan.shared_bytes, to_int(sums * sum_bytes(problem.dtype)));
    plan.sums = lay_out_partial_sums(problem, 1);
    plan.sums.splits = plan.blocks / plan.channel_tiles.value();
  }
  return plan;
}

}  // namespace tileconv::cuda
