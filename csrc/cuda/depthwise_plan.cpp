#include "cuda/depthwise_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace tileconv::cuda {
namespace {

constexpr int kWidth = kAxes - 1;
constexpr int kQuad = 4;  // Sums in a 16-byte access of float32.
// Eight lanes are what shared memory serves at once, and 32 are a warp.
constexpr std::array kLaneCounts = {8, 16, 32};
// A first bound on a tile's taps along one axis, which keeps its size far from overflow.
constexpr Index kMaxTileTaps = 256;
// Kernels count taps and tiles in an int, which saves them registers and time.
constexpr Index kMaxCount = Index{1} << 30;

Index odd_quads(Index count) { return (ceil_div(count, kQuad) | 1) * kQuad; }

// The whole problem in the terms of the header.
struct Geometry {
  Problem problem;
  bool reduces = false;
  Extents interleave{}, phases{}, residues{}, steps{}, taps{};
};

std::optional<Geometry> split_axes(const Problem& problem, bool reduces) {
  const Index widest = std::max(problem.in_channels, problem.out_channels);
  const bool empty = problem.batch == 0 || problem.in_channels == 0 || problem.out_channels == 0 ||
                     volume(problem.extents(&Axis::output)) == 0;
  if (empty || widest > kMaxNarrowChannels || problem.taps() > kMaxCount) return std::nullopt;
  Geometry whole{problem, reduces};
  for (int a = 0; a < kAxes; ++a) {
    Axis& axis = whole.problem.axes[a];
    if (axis.output == 1) axis.stride = 1;  // Unused, and then of any size.
    const Index common = std::gcd(axis.stride, axis.dilation);
    // If each tap has a phase to itself, nothing slides, and the outputs need no interleaving.
    const bool slides = axis.kernel > axis.stride / common;
    whole.phases[a] = slides ? axis.stride / common : std::max<Index>(1, axis.kernel);
    whole.interleave[a] = slides ? axis.dilation / common : 1;
    whole.residues[a] = std::min(whole.interleave[a], axis.output);
    whole.steps[a] = ceil_div(axis.output, whole.interleave[a]);
    whole.taps[a] = std::max<Index>(1, ceil_div(axis.kernel, whole.phases[a]));
  }
  if (volume(whole.phases) > kDepthwiseSharedBytes) return std::nullopt;
  return whole;
}

// The free choices. The width's steps are whole strips.
struct Shape {
  Index lanes = 0;
  Index residues = 1;
  Extents steps{}, taps{};
};

struct PlaneSizes {
  Index channels, rows, columns, down, segment, row_pitch, segment_pitch, pitch, bytes, table_bytes;
};

// What follows from a shape.
struct Sizes {
  Index groups, strips, lines, line_pitch, lane_pitch, runs, jobs;
  PlaneSizes x, y;
  Index planes_bytes, bytes;
};

// A warp covers this many positions of each chunk.
Index skew_of(Index chunks) { return round_up(ceil_div(kWarpSize, chunks), kQuad) % kWarpSize; }

PlaneSizes size_planes(DType dtype, const ActivationStrides& strides, Index channels, Index rows,
                       Index segments, Index segment) {
  const Index chunks = ceil_div(channels, chunk_size(dtype));
  PlaneSizes sizes{.channels = channels, .rows = rows, .columns = segments * segment};
  sizes.down = rows * (strides.channel == 1 ? 1 : chunks);
  sizes.segment = segment;
  if (strides.channel == 1) {
    sizes.row_pitch = sizes.columns;
    sizes.segment_pitch = segment;
  } else {
    // Odd multiples of a segment's share of the banks keep 2, 4 or 8 segments apart.
    const auto sharers = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(segments)));
    const Index share = std::max<Index>(kQuad, kWarpSize / sharers);
    sizes.row_pitch = segment;
    sizes.segment_pitch = (ceil_div(rows * segment, share) | 1) * share;
  }
  sizes.pitch =
      odd_quads((rows - 1) * sizes.row_pitch + (segments - 1) * sizes.segment_pitch + segment);
  // Items that are smaller than a chunk take no larger a skew.
  const Index skew = skew_of(chunks);
  const Index planes = chunks * chunk_size(dtype);
  sizes.bytes = (planes * sizes.pitch + (planes - 1) / 8 * skew) * sum_bytes(dtype);
  sizes.table_bytes = (sizes.down + sizes.columns) * Index{sizeof(TableEntry)};
  return sizes;
}

Sizes size_tile(const Geometry& whole, const Shape& shape) {
  const Problem& problem = whole.problem;
  const auto extent = [&](int a) { return whole.phases[a] * (shape.steps[a] + shape.taps[a] - 1); };
  Sizes sizes{.groups = std::min(shape.lanes / problem.out_channels, problem.groups)};
  sizes.strips = volume(shape.steps) / kStripLength * shape.residues;
  sizes.lines = volume(whole.phases) * shape.taps[0] * shape.taps[1];
  sizes.line_pitch = round_up(shape.taps[kWidth], kQuad);
  sizes.lane_pitch = odd_quads(problem.in_channels * sizes.lines * sizes.line_pitch);
  sizes.runs = ceil_div(shape.taps[kWidth], kRunLength);
  sizes.jobs = problem.in_channels * sizes.lines * sizes.runs;
  sizes.x = size_planes(problem.dtype, problem.x, sizes.groups * problem.in_channels,
                        extent(0) * extent(1), shape.residues * whole.phases[kWidth],
                        round_up(shape.steps[kWidth] + shape.taps[kWidth] - 1, kQuad));
  sizes.y = size_planes(problem.dtype, problem.y, sizes.groups * problem.out_channels,
                        shape.steps[0] * shape.steps[1], shape.residues, shape.steps[kWidth]);
  const Index sum = sum_bytes(problem.dtype);
  if (whole.reduces) {
    // At the end, the planes make room for each thread's sums and its bias gradient.
    const Index exchange = Index{kDepthwiseThreads} * (kRunLength + 1) * sum;
    sizes.planes_bytes = std::max(sizes.x.bytes + sizes.y.bytes, exchange);
    sizes.bytes = sizes.strips * Index{sizeof(Strip)};
  } else {
    sizes.planes_bytes = std::max(sizes.x.bytes, sizes.y.bytes);  // y takes x's place.
    sizes.bytes = sizes.y.channels * sizes.lane_pitch * sum + sizes.lines * Index{sizeof(Line)};
  }
  sizes.bytes += sizes.planes_bytes + sizes.x.table_bytes + sizes.y.table_bytes;
  return sizes;
}

// Halves whatever costs least to halve. False if the tile is a single strip under a single tap.
bool shrink(const Geometry& whole, Shape& shape) {
  const auto halve = [](Index total, Index& piece) {
    if (piece == 1) return false;
    piece = even_piece(total, ceil_div(piece, 2));
    return true;
  };
  for (int a = 0; a < kAxes; ++a) {  // A halo that is larger than what it surrounds.
    if (shape.taps[a] > shape.steps[a]) return halve(whole.taps[a], shape.taps[a]);
  }
  const int taller = shape.steps[0] >= shape.steps[1] ? 0 : 1;
  if (halve(whole.steps[taller], shape.steps[taller])) return true;
  if (halve(whole.residues[kWidth], shape.residues)) return true;
  Index strips = shape.steps[kWidth] / kStripLength;
  const bool narrower = halve(ceil_div(whole.steps[kWidth], kStripLength), strips);
  shape.steps[kWidth] = strips * kStripLength;
  return narrower || halve(whole.taps[kWidth], shape.taps[kWidth]);
}

Index count_tiles(const Extents& total, const Extents& piece) {
  return ceil_div(total[0], piece[0]) * ceil_div(total[1], piece[1]) * ceil_div(total[2], piece[2]);
}

// Instructions for one image, estimated from the kernels' source.
double estimate_cost(const Geometry& whole, const Shape& shape, const Sizes& sizes) {
  constexpr double kPerStagedElement = 8;
  constexpr double kPerRun = 24;                          // Its loads, beside its FMAs.
  constexpr double kPerTile = 150.0 * kDepthwiseThreads;  // Indices, tables and barriers.
  constexpr double kBurstBytes = 64;  // DRAM moves this much, however little of it is wanted.
  const Problem& problem = whole.problem;
  const auto real = [](Index value) { return static_cast<double>(value); };
  const auto staging = [&](const PlaneSizes& planes, const ActivationStrides& strides) {
    const Index run = strides.channel == 1 ? planes.channels : planes.columns;
    const double waste = std::max(1.0, kBurstBytes / real(run * element_bytes(problem.dtype)));
    const Index channels = round_up(planes.channels, chunk_size(problem.dtype));
    return real(channels * planes.rows * planes.columns) * kPerStagedElement * (1 + waste) / 2;
  };
  const double per_run = kStripLength * real(shape.taps[kWidth]) / real(sizes.runs) + kPerRun;
  const double tap_tiles = real(count_tiles(whole.taps, shape.taps));
  double visits = tap_tiles;
  double cost = real(shape.lanes * sizes.strips * sizes.jobs) * per_run * tap_tiles;
  if (whole.reduces) visits *= real(ceil_div(sizes.jobs, kDepthwiseThreads / shape.lanes));
  cost += visits * (staging(sizes.x, problem.x) + kPerTile);
  cost += (whole.reduces ? visits : 1) * staging(sizes.y, problem.y);
  return cost * real(ceil_div(problem.groups, sizes.groups)) *
         real(count_tiles(whole.steps, shape.steps)) *
         real(count_tiles(whole.residues, {1, 1, shape.residues}));
}

// A bound on the blocks of either primitive, and so on each of their digits.
bool has_countable_tiles(const Geometry& whole, const Shape& shape, const Sizes& sizes) {
  double count = 1;
  for (const Index factor :
       {whole.problem.batch, ceil_div(whole.problem.groups, sizes.groups),
        count_tiles(whole.steps, shape.steps), count_tiles(whole.residues, {1, 1, shape.residues}),
        count_tiles(whole.taps, shape.taps),
        ceil_div(sizes.jobs, kDepthwiseThreads / shape.lanes)}) {
    count *= static_cast<double>(factor);
  }
  return count <= kMaxCount;
}

// Tries a dozen shapes that fill the block: this runs on every call.
std::optional<Shape> choose_shape(const Geometry& whole) {
  constexpr Index kDeepTile = 4;
  const Index row_strips = ceil_div(whole.steps[kWidth], kStripLength);
  const bool one_row = whole.steps[0] * whole.steps[1] == 1;
  std::optional<Shape> best;
  double best_cost = 0;
  for (const Index lanes : kLaneCounts) {
    const Index capacity = kDepthwiseThreads / lanes * kStripsPerThread;
    const Index residues = even_piece(whole.residues[kWidth], capacity);
    const Index room = capacity / residues;
    for (Index strips = std::min(room, row_strips); strips > 0; strips = one_row ? 0 : strips / 2) {
      Shape shape{.lanes = lanes, .residues = residues};
      const Index across = even_piece(row_strips, strips);
      const Index rows = room / across;
      const Index deepest = std::max(rows / whole.steps[1], std::min(kDeepTile, rows / kDeepTile));
      const Index depth = even_piece(whole.steps[0], std::max<Index>(1, deepest));
      shape.steps = {depth, even_piece(whole.steps[1], rows / depth), across * kStripLength};
      for (int a = 0; a < kAxes; ++a) shape.taps[a] = even_piece(whole.taps[a], kMaxTileTaps);
      Sizes sizes = size_tile(whole, shape);
      while (sizes.bytes > kDepthwiseSharedBytes && shrink(whole, shape)) {
        sizes = size_tile(whole, shape);
      }
      if (sizes.bytes > kDepthwiseSharedBytes || !has_countable_tiles(whole, shape, sizes))
        continue;
      const double cost = estimate_cost(whole, shape, sizes);
      if (best && cost >= best_cost) continue;
      best = shape;
      best_cost = cost;
    }
  }
  return best;
}

// choose_shape() has made sure that they fit.
int to_int(Index value) { return static_cast<int>(value); }
IntDivisor to_divisor(Index value) { return IntDivisor(to_int(value)); }

Planes describe_planes(const Problem& problem, const PlaneSizes& sizes, const void* data,
                       const ActivationStrides& strides, Index group_channels,
                       const Extents& extents) {
  const int access =
      widest_access(data, problem.dtype, strides, problem.batch,
                    std::gcd(sizes.channels, problem.groups * group_channels), extents);
  const Index chunks = ceil_div(sizes.channels, item_channels(chunk_size(problem.dtype), access));
  const Index across = sizes.columns * (strides.channel == 1 ? chunks : 1);
  const Index threads_across = even_piece(across, kDepthwiseThreads);
  return {.data = data,
          .strides = strides,
          .group_channels = to_int(group_channels),
          .rows = to_divisor(sizes.rows),
          .chunks = to_divisor(chunks),
          .segment = to_divisor(sizes.segment),
          .columns = to_int(sizes.columns),
          .row_pitch = to_int(sizes.row_pitch),
          .segment_pitch = to_int(sizes.segment_pitch),
          .across = to_int(across),
          .down = to_int(sizes.down),
          .threads_across = to_divisor(threads_across),
          .threads_down = to_int(kDepthwiseThreads / threads_across),
          .pitch = to_int(sizes.pitch),
          .skew = to_int(skew_of(chunks)),
          .along_channels = strides.channel == 1,
          .access = access};
}

// `blocks` counts the tiles of positions. The end of y's table is free for what a primitive adds.
DepthwiseTiles describe_tiles(const Geometry& whole, const Shape& shape, const Sizes& sizes,
                              const void* x, const void* y) {
  const Problem& problem = whole.problem;
  DepthwiseTiles tiles{.axes = {},
                       .x = describe_planes(problem, sizes.x, x, problem.x, problem.in_channels,
                                            problem.extents(&Axis::input)),
                       .y = describe_planes(problem, sizes.y, y, problem.y, problem.out_channels,
                                            problem.extents(&Axis::output)),
                       .groups = problem.groups,
                       .group_tiles = to_divisor(ceil_div(problem.groups, sizes.groups)),
                       .groups_per_tile = to_int(sizes.groups),
                       .tap_tiles = to_int(count_tiles(whole.taps, shape.taps)),
                       .lanes = to_divisor(shape.lanes),
                       .in_channels = to_divisor(problem.in_channels),
                       .out_channels = to_divisor(problem.out_channels),
                       .residues = to_divisor(shape.residues),
                       .strips_per_segment = to_divisor(shape.steps[kWidth] / kStripLength),
                       .lines = to_divisor(sizes.lines),
                       .strips = to_int(sizes.strips),
                       .shared_bytes = to_int(sizes.bytes),
                       .blocks = problem.batch};
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = problem.axes[a];
    tiles.axes[a] = {
        .axis = axis,
        .interleave = whole.interleave[a],
        .taps_in_all_phases = axis.kernel / whole.phases[a],
        .longer_phases = to_int(axis.kernel % whole.phases[a]),
        .residue_tiles = to_divisor(ceil_div(whole.residues[a], a == kWidth ? shape.residues : 1)),
        .step_tiles = to_divisor(ceil_div(whole.steps[a], shape.steps[a])),
        .tap_tiles = to_divisor(ceil_div(whole.taps[a], shape.taps[a])),
        .phases = to_divisor(whole.phases[a]),
        .steps = to_divisor(shape.steps[a]),
        .taps = to_divisor(shape.taps[a]),
        .span = to_divisor(shape.steps[a] + shape.taps[a] - 1)};
    tiles.blocks *= Index{tiles.axes[a].residue_tiles.value()} * tiles.axes[a].step_tiles.value();
  }
  tiles.y.planes_at = whole.reduces ? to_int(sizes.x.bytes) : 0;
  tiles.x.table_at = to_int(sizes.planes_bytes);
  tiles.y.table_at = tiles.x.table_at + to_int(sizes.x.table_bytes);
  return tiles;
}

}  // namespace

std::optional<DepthwiseCorrelation> plan_depthwise_correlation(const Problem& problem,
                                                               const void* x, const void* y) {
  const std::optional<Geometry> whole = split_axes(problem, false);
  const std::optional<Shape> shape = whole ? choose_shape(*whole) : std::nullopt;
  if (!whole || !shape) return std::nullopt;
  const Sizes sizes = size_tile(*whole, *shape);
  DepthwiseCorrelation plan{describe_tiles(*whole, *shape, sizes, x, y)};
  plan.tap_strides = problem.w.tap;
  plan.w_group = problem.w.group;
  plan.w_out = problem.w.out;
  plan.w_in = problem.w.in;
  plan.line_pitch = to_divisor(sizes.line_pitch);
  plan.lane_pitch = to_int(sizes.lane_pitch);
  plan.lines_at = plan.y.table_at + to_int(sizes.y.table_bytes);
  plan.weights_at = plan.lines_at + to_int(sizes.lines * Index{sizeof(Line)});
  plan.blocks *= plan.group_tiles.value();
  return plan;
}

std::optional<DepthwiseReduction> plan_depthwise_reduction(const Problem& problem, const void* x,
                                                           const void* y) {
  const std::optional<Geometry> whole = split_axes(problem, true);
  const std::optional<Shape> shape = whole ? choose_shape(*whole) : std::nullopt;
  if (!whole || !shape) return std::nullopt;
  const Sizes sizes = size_tile(*whole, *shape);
  DepthwiseReduction plan{describe_tiles(*whole, *shape, sizes, x, y)};
  const Extents kernel = problem.extents(&Axis::kernel);
  const Index pitch = problem.in_channels;
  plan.tap_strides = {kernel[1] * kernel[2] * pitch, kernel[2] * pitch, pitch};
  const Index slots = kDepthwiseThreads / shape->lanes;
  const Index jobs_per_block = even_piece(sizes.jobs, slots);
  plan.runs = to_divisor(sizes.runs);
  plan.jobs_per_block = to_divisor(jobs_per_block);
  plan.job_tiles = to_divisor(ceil_div(sizes.jobs, jobs_per_block));
  plan.jobs = to_int(sizes.jobs);
  plan.shares = to_int(slots / jobs_per_block);
  plan.strips_at = plan.y.table_at + to_int(sizes.y.table_bytes);
  plan.tiles = to_int(plan.blocks);
  const Index blocks = Index{plan.group_tiles.value()} * plan.job_tiles.value() * plan.tap_tiles;
  plan.sums = plan_partial_sums(problem, pitch, plan.tiles, blocks);
  plan.blocks = blocks * plan.sums.splits;
  return plan;
}

}  // namespace tileconv::cuda
