// Correlates by Winograd's method. A task transforms a box of the input, for all its channels.
// Then, slice by slice of the output channels, it multiplies point by point and transforms back.
#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "cpu/driver/tasks.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/winograd/points.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

// With kept weights, the points of a box should stay in L2, but have enough rows for each weight.
constexpr Index kPointBytes = 512 << 10;
constexpr Index kLeastSquares = 48;
// Otherwise each box transforms the weights anew, a chunk at a time, so boxes are larger.
constexpr Index kMostSquares = 96;
constexpr Index kBlockTerms = 64;  // Their transformed weights about fill L2.

constexpr Index kBoxesToKeepWeights = 3;
constexpr Index kKeptWeightBytes = 4 << 20;

enum Buffer : std::uint8_t {
  kStaging,
  kInputPoints,
  kOutputPoints,
  kWeights,
  kWeightPoints,
  kBias
};

Index square_bytes(const Job& job, Index channels) {
  const Blocking blocks = job.blocking();
  return kPoints * round_up(channels, blocks.channel_unit()) * blocks.group_unit() *
         job.element_bytes();
}

bool weights_fit(const Job& job, const SquareShape& shape) {
  const Correlation& correlation = job.correlation;
  const Index groups = ceil_div(correlation.output.groups, job.blocking().group_unit());
  return square_bytes(job, correlation.output.channels) * groups * correlation.input.channels *
             shape.part_count() * correlation.axes[0].taps * volume(correlation.phase_counts()) <=
         kKeptWeightBytes;
}

Index most_squares(const Job& job) {
  const Correlation& correlation = job.correlation;
  const SquareShape shape = *square_shape(correlation);
  if (!weights_fit(job, shape)) return kMostSquares;
  const Index groups = ceil_div(split_groups(job).largest(), job.blocking().group_unit());
  const Index bytes = square_bytes(job, correlation.input.channels) * shape.part_count() +
                      square_bytes(job, job.block_of(correlation.output.channels));
  return std::clamp(kPointBytes / (groups * bytes), kLeastSquares, kMostSquares);
}

struct Tiling {
  Tiling(const Job& job, Index squares);
  Index thread_bytes() const { return scratch_bytes(thread_sizes(), job.kernels.dtype); }
  Index channels_at_once() const { return keeps_weights ? correlation.input.channels : chunk; }
  Index phase_of(const Place& place) const {
    const Coordinates phases = correlation.phase_counts();
    return place.sheet[0] % phases[2] * phases[3] + place.sheet[1] % phases[3];
  }
  Index weight_set(const Place& place, Range outputs) const {
    const Index group = place.groups.begin / job.blocking().group_unit();
    return (phase_of(place) * groups.finest_pieces() + group) * slices() + outputs.begin / slice;
  }
  Index slices() const { return ceil_div(correlation.output.channels, slice); }
  // One set of transformed weights for each phase, block of groups and slice.
  Index weight_sets() const {
    return volume(correlation.phase_counts()) * groups.finest_pieces() * slices();
  }
  BufferSizes thread_sizes() const {
    return {tiles.staged_elements(),
            input.elements(),
            output.elements(),
            weights.elements,
            (keeps_weights ? weight_sets() : 1) * kPoints * weight_point_stride,
            bias.elements};
  }

  const Job& job;
  const Correlation& correlation;
  WinogradTiles tiles;
  Index slice, chunk;
  Split groups, outputs;
  bool keeps_weights;
  PointLayout input, output;
  TileLayout bias;
  TileLayout weights;  // A chunk and a slice, before their transform.
  // A point's weights are [term][block of the slice][lane], which the product reads in order.
  Index term_stride, weight_point_stride;
};

Tiling::Tiling(const Job& job, Index squares)
    : job(job), correlation(job.correlation), tiles(job, squares, 1) {
  const Blocking blocks = job.blocking();
  const DType dtype = job.kernels.dtype;
  const SquareShape& shape = tiles.shape();
  const Index channels = correlation.input.channels;
  slice = job.block_of(correlation.output.channels);
  chunk = Split(channels, blocks.channel_unit(), kBlockTerms / tiles.terms_per_channel()).largest();
  groups = split_groups(job);
  outputs = Split(correlation.output.channels, slice);
  keeps_weights = weights_fit(job, shape) &&
                  tiles.boxes() >= kBoxesToKeepWeights * volume(correlation.phase_counts());
  // In blocks of half a cache line, a register tile would touch too little of each for the hardware
  // to prefetch it.
  const bool by_square = !blocks.across_groups && blocks.width * job.element_bytes() < kCacheLine;
  input =
      tiles.input_points(channels, by_square && (keeps_weights || chunk == job.block_of(channels)));
  output = tiles.output_points(slice, by_square);
  bias = TileLayout(blocks, groups.largest(), slice, {1, 1, 1, 1}, dtype);
  const Coordinates phases = correlation.phase_counts();
  weights = TileLayout(blocks, 1, slice,
                       {chunk, correlation.weights.size[1],
                        (shape.taps - 1) * shape.parts[0] * phases[2] + shape.parts[0],
                        (shape.taps - 1) * shape.parts[1] * phases[3] + shape.parts[1]},
                       dtype);
  term_stride = ceil_div(slice, blocks.channel_unit()) * job.kernels.lanes;
  weight_point_stride =
      staggered(channels_at_once() * tiles.terms_per_channel() * term_stride, dtype);
}

// Transforms the weights of some input and output channels, in the phase of a place.
void expand_weights(const Tiling& tiling, const View& weights, const Place& place, Range slice,
                    Range chunk, Address staging, Address points) {
  const Kernels& kernels = tiling.job.kernels;
  const Correlation& correlation = tiling.correlation;
  const SquareShape& shape = tiling.tiles.shape();
  Tile tile{tiling.weights, staging};
  // The taps are staged in ascending order, with zeros where the square is larger than the kernel.
  Region region = weight_region(correlation.weights, place.groups, slice, chunk);
  Coordinates first{};
  Coordinates step{};
  for (int i = 0; i < 2; ++i) {
    const AxisPhase& phase = tiling.tiles.phase(place, i);
    const Index tap_step = phase.tap_step > 0 ? 1 : -correlation.axes[i + 1].phase_count();
    const Index reach = (shape.taps * shape.parts[i] - 1) * tap_step;
    region.runs[i + 2] = {phase.first_tap + std::min<Index>(0, reach), std::abs(reach) + 1};
    first[i + 2] = std::max<Index>(0, -reach);
    step[i + 2] = tap_step * tile.layout.stride[i + 2];
  }
  load_tile(kernels, weights, region, tile);

  const AxisPhase& depth = correlation.axes[0].phases[0];
  const Index terms = tiling.tiles.terms_per_channel();
  for (Index term = 0; term < terms; ++term) {
    const Index part = term % shape.part_count();
    first[1] = depth.first_tap + term / shape.part_count() * depth.tap_step;
    const Address corner = tile.data + dot(first, tile.layout.stride) +
                           part / shape.parts[1] * step[2] + part % shape.parts[1] * step[kWidth];
    // The blocks of a slice are the items, so that the points are written in order.
    kernels.weight_transforms[shape.taps].expand(
        {.items = ceil_div(slice.size, tile.layout.blocking.channel_unit()),
         .blocks = chunk.size,
         .squares = {corner.data, tile.layout.channel_stride, tile.layout.stride[0]},
         .row_stride = step[2] * shape.parts[0],
         .column_stride = step[kWidth] * shape.parts[1],
         .points = {(points + term * tiling.term_stride).data, kernels.lanes,
                    terms * tiling.term_stride},
         .point_stride = tiling.weight_point_stride});
  }
}

struct Shared {
  const Tiling& tiling;
  // For each phase. Of all channels if the weights are kept, else of a chunk.
  const std::vector<std::array<Terms<Step>, kPointKinds>>& steps;
  Views views;
  Tasks tasks;
  std::atomic<bool> finite{true};
};

class Worker {
 public:
  explicit Worker(Shared& shared)
      : shared_(shared),
        tiling_(shared.tiling),
        tiles_(tiling_.tiles),
        kernels_(tiling_.job.kernels),
        scratch_(Scratch::Kind::thread, tiling_.thread_sizes(), kernels_.dtype),
        prepared_(tiling_.keeps_weights ? tiling_.weight_sets() : 1) {
    const Index unit = tiling_.job.blocking().channel_unit();
    for (Index block = 0; block < tiling_.term_stride / kernels_.lanes; ++block) {
      columns_.push_back({block * kernels_.lanes, tiling_.output.tile.offset(0, block * unit)});
    }
  }

  void run(Index number) {
    if (!shared_.finite) return;
    const Task task = shared_.tasks[number];
    const Place place = place_of(task);
    const Range channels{0, tiling_.correlation.input.channels};
    squares_.update(tiles_, place, tiling_.input, tiling_.output);
    tiles_.expand_input(shared_.views.input, place, channels, scratch_[kStaging], tiling_.input,
                        scratch_[kInputPoints]);
    for_each_block(task.outputs, tiling_.slice, [&](Range slice) {
      // Meanwhile, fetch where this slice goes and, with the last one, the next task's input.
      prefetch_.clear();
      prefetch_.add(shared_.views.output, tiles_.output_region(place, slice));
      if (slice.end() == task.outputs.end() && number + 1 < shared_.tasks.count()) {
        tiles_.prefetch_input(shared_.views.input, place_of(shared_.tasks[number + 1]), channels,
                              prefetch_);
      }
      Prefetch* prefetch = prefetch_.spread_over(tiles_.vector_fmas(place, channels.size, slice));
      for_each_block(place.groups, tiling_.job.blocking().group_unit(), [&](Range block) {
        multiply({block, place.sheet, place.box}, block.begin - place.groups.begin, slice,
                 prefetch);
      });
      contract(place, slice);
    });
  }

 private:
  Place place_of(const Task& task) const {
    const Index across = tiles_.shape().sheets[1];
    return {task.groups, {task.sheet / across, task.sheet % across}, task.box};
  }

  // For one block of groups, which begins at `group` in the tiles.
  void multiply(const Place& place, Index group, Range slice, Prefetch* prefetch) {
    const Blocking blocks = tiling_.job.blocking();
    const Index channels = tiling_.correlation.input.channels;
    const Index set = tiling_.keeps_weights ? tiling_.weight_set(place, slice) : 0;
    const bool prepared = std::exchange(prepared_[set], tiling_.keeps_weights) != 0;
    const Address weights = scratch_[kWeightPoints] + set * kPoints * tiling_.weight_point_stride;
    const Address output = scratch_[kOutputPoints] + tiling_.output.tile.offset(group, 0);
    const Index most_channels = tiling_.channels_at_once();
    const auto& all_steps = shared_.steps[tiling_.phase_of(place)];
    for_each_block({0, channels}, most_channels, [&](Range chunk) {
      if (!prepared) {
        for_each_block(chunk, tiling_.chunk, [&](Range some) {
          const Index terms_before = (some.begin - chunk.begin) * tiles_.terms_per_channel();
          expand_weights(tiling_, shared_.views.weights, place, slice, some, scratch_[kWeights],
                         weights + terms_before * tiling_.term_stride);
        });
      }
      const Address input = scratch_[kInputPoints] + tiling_.input.tile.offset(group, chunk.begin);
      Product product{.columns = columns_.data(),
                      .column_count = ceil_div(slice.size, blocks.channel_unit()),
                      .a_has_lanes = blocks.across_groups,
                      .start = chunk.begin == 0 ? Start::zero : Start::previous,
                      .prefetch = prefetch};
      for (Index point = 0; point < kPoints; ++point) {
        const Selection<Line>& squares = squares_.of(point);
        const Terms<Step>& steps = all_steps[kind_of(point)];
        product.a = (input + point * tiling_.input.point_stride).data;
        product.b = (weights + point * tiling_.weight_point_stride).data;
        product.c = (output + point * tiling_.output.point_stride).data;
        product.rows = squares.needed.data();
        product.row_count = std::ssize(squares.needed);
        product.steps = steps.needed.data();
        product.step_count = steps.needed_by_channel * chunk.size;
        kernels_.multiply(product);
        if (chunk.begin == 0) {
          zero_rows(kernels_, product, squares.spare.data(), std::ssize(squares.spare));
        }
      }
    });
  }

  void contract(const Place& place, Range slice) const {
    const Views& correlation = shared_.views;
    const Tile bias{tiling_.bias, scratch_[kBias]};
    if (correlation.bias.data)
      load_tile(kernels_, correlation.bias, box_region(place.groups, slice), bias);
    const Tile tile = tiles_.output_tile(place, slice.size, scratch_[kStaging]);
    const auto contract_row = [&](Transform row, Index group) {
      row.start = correlation.bias.data ? Start::column_bias : Start::zero;
      row.bias.data = bias.at(group, 0).data;
      if (!kernels_.output_transforms[tiles_.shape().side].contract(row)) shared_.finite = false;
    };
    tiles_.for_each_output_row(place, slice.size, tile, tiling_.output, scratch_[kOutputPoints],
                               contract_row);
    store_tile(kernels_, correlation.output, tiles_.output_region(place, slice), tile);
  }

  Shared& shared_;
  const Tiling& tiling_;
  const WinogradTiles& tiles_;
  const Kernels& kernels_;
  const Scratch scratch_;
  std::vector<std::uint8_t> prepared_;  // For each set of weights.
  PrefetchQueue prefetch_;
  SquareLists<Line> squares_;
  std::vector<Line> columns_;
};

class WinogradCorrelate final : public Driver {
 public:
  explicit WinogradCorrelate(const Job& job) : Driver(job) {
    const std::vector<Index> terms =
        tiling_.tiles.list_terms(tiling_.input, tiling_.channels_at_once());
    for_each_position(job.correlation.phase_counts(), [&](const Coordinates& phase) {
      steps_.push_back(select_terms<Step>(tiling_.tiles, {.sheet = {phase[2], phase[3]}}, terms,
                                          std::ssize(terms), tiling_.term_stride));
    });
  }

  Plan describe() const override {
    return {
        .tiles = tiling_.tiles.describe() + ", " + std::to_string(tiling_.slice) + " channels out",
        .tasks = tasks(wanted_tasks(job_.cycles)).count(),
        .thread_bytes = tiling_.thread_bytes()};
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override {
    Shared shared{tiling_, steps_, job_.views(operands), tasks(team.working)};
    run_tasks<Worker>(shared.tasks.count(), team, shared);
    return shared.finite;
  }

 private:
  Tasks tasks(Index threads) const {
    const Index sheets = tiling_.tiles.shape().sheet_count();
    return Tasks{tiling_.tiles.grid(), tiling_.groups, tiling_.outputs, sheets}.shared_out(threads);
  }

  const Tiling tiling_ = fitted_tiling<Tiling>(job_, most_squares(job_));
  std::vector<std::array<Terms<Step>, kPointKinds>> steps_;
};

}  // namespace

const Implementation kWinogradCorrelate = {estimate_winograd, make_driver<WinogradCorrelate>};

}  // namespace tileconv::cpu
