// The weight gradient for any shape: a product whose steps are the positions of a box, whose rows
// are input channels and taps, and whose columns are output channels.
//
// With lanes across positions, each weight has a vector of sums, whose lanes are added up at the
// end of the box. Lanes beyond a row hold zeros of the output's gradient. Those would turn a NaN or
// an infinity beside them into a NaN, so such a result is refused.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/halo.h"
#include "cpu/lookahead.h"
#include "cpu/reduce.h"

namespace tileconv::cpu {
namespace {

// A slice of each tensor.
constexpr Index kTileBytes = 320 << 10;
// Keeps the table of steps in L1.
constexpr Index kMostSteps = 2048;
constexpr Index kSliceRows = 576;
constexpr Index kSliceChannels = 160;
constexpr Index kMostOutputs = 256;
// With lanes across positions, a slice's vectors of sums stay in L2.
constexpr Index kMostSumVectors = 2048;

enum Buffer : std::uint8_t { kInput, kOutput, kLaneSums };

struct Tiling {
  explicit Tiling(const Job& job);
  bool by_position() const { return job.lanes == Lanes::positions; }

  const Job& job;
  const Correlation& correlation;
  Index slice = 1;         // Input channels that are staged together.
  Index rows_at_once = 1;  // In a product: all of a slice, unless they are vectors of sums.
  Grid grid;
  Halo halo;
  bool input_in_place = false;
  TileLayout input, output;  // With lanes across positions, they have the same strides.
  Reduction reduction;
};

Tiling::Tiling(const Job& job) : job(job), correlation(job.correlation) {
  const Index vector = job.kernels.lanes;
  const DType dtype = job.kernels.dtype;
  const Blocking blocks = job.blocking();
  const Blocking input_blocks = input_blocking(job.lanes, vector, correlation.input);
  const Index taps = correlation.taps();
  const Index input_unit = input_blocks.channel_unit();
  slice = Split(correlation.input.channels, input_unit,
                std::min(kSliceRows / taps, kSliceChannels / (blocks.across_groups ? 8 : 1)))
              .largest();
  slice = std::max<Index>(1, slice);
  rows_at_once = by_position() ? std::min(slice * taps, kSliceRows) : slice * taps;

  // Finer pieces would leave the register tile half empty.
  constexpr Index kLeastRows = 12;
  const Index output_unit = job.lanes == Lanes::channels ? vector : job.kernels.tile_columns;
  const Index most_outputs = by_position()
                                 ? std::min(kMostSumVectors / rows_at_once, kSliceChannels)
                                 : kMostOutputs / blocks.group_unit();
  reduction.taps = {correlation.axes[0].taps, correlation.axes[1].taps, correlation.axes[2].taps};
  reduction.groups = Split(correlation.output.groups, blocks.group_unit(),
                           groups_together(correlation, blocks, kTileBytes / job.element_bytes()));
  split_weights(job, output_unit, most_outputs, round_up(ceil_div(kLeastRows, taps), input_unit),
                std::numeric_limits<Index>::max(), reduction);

  const Index groups = reduction.groups.largest();
  const Index outputs = reduction.outputs.largest();
  const auto bytes = [&](Index channels, Index unit) {
    return static_cast<double>(round_up(groups, blocks.group_unit()) * round_up(channels, unit) *
                               job.element_bytes());
  };
  const double output_bytes = bytes(std::min(outputs, kSliceChannels), blocks.channel_unit());
  const double least_bytes = static_cast<double>(kTileBytes) /
                             static_cast<double>(kMostSteps * (by_position() ? vector : 1));
  grid =
      Grid({.extents = correlation.extents(),
            .staged =
                [this](const Coordinates& box) {
                  return Halo::size_at_most(correlation, box, by_position());
                },
            .staged_cost = bytes(slice, input_unit) + (by_position() ? output_bytes : 0),
            .own_cost = by_position() ? least_bytes : std::max(output_bytes, least_bytes),
            .budget = kTileBytes,
            .wanted_boxes = wanted_chunks(job, reduction),
            .planar = job.planar(),
            .width_unit = by_position() || (job.planar() && correlation.pointwise()) ? vector : 1});
  reduction.boxes = grid.count();

  halo = Halo(correlation, grid.largest(), by_position());
  input_in_place = correlation.pointwise() && job.has_compute_type(correlation.input) &&
                   job.lanes == Lanes::channels;
  const Index slack = by_position() ? vector : 0;
  input = input_in_place ? TileLayout(Blocking{}, correlation.input)
                         : TileLayout(input_blocks, groups, slice, halo.size(), dtype, slack);
  output = TileLayout(blocks, groups, outputs, by_position() ? halo.size() : grid.largest(), dtype,
                      slack);
  reduction.buffers = {input.elements, output.elements,
                       by_position() ? outputs * rows_at_once * vector : 0};
}

class Reducer final : public BoxReducer {
 public:
  Reducer(const Tiling& tiling, const Scratch& scratch)
      : tiling_(tiling),
        correlation_(tiling.correlation),
        kernels_(tiling.job.kernels),
        scratch_(scratch),
        output_{tiling.output, scratch[kOutput]} {
    // Spare lanes read what an earlier box left, which is harmless, but not what another call did.
    if (tiling.by_position()) zero_elements(scratch[kInput], tiling.input.elements);
  }

  bool add(Index box_index, const WeightPiece& piece, Start start) override {
    const Box box = tiling_.grid[box_index];
    if (rows_.empty()) list_weights(piece.weights.layout);
    if (box.size != listed_size_) list_steps(box.size);
    load_tile(kernels_, correlation_.output, box_region(piece.groups, piece.outputs, box), output_);
    if (piece.bias.data) add_bias(piece, box.size);
    if (tiling_.by_position() && start == Start::zero) {
      zero_planes(piece.weights, piece.groups.size, piece.outputs.size,
                  piece.inputs.size * correlation_.taps());
    }
    bool finite = true;
    for_each_slice(piece.inputs, tiling_.slice, [&](Range slice) {
      const Tile input = stage_input(piece.groups, slice, box);
      const Tile sums = piece.weights.from(0, 0, {slice.begin - piece.inputs.begin});
      Prefetch* prefetch = look_ahead(box_index, piece, slice);
      const Index group_unit = output_.layout.blocking.group_unit();
      for (Index group = 0; group < piece.groups.size; group += group_unit) {
        finite &= multiply(input.at(group, 0), output_.at(group, 0), sums.from(group, 0),
                           slice.size * correlation_.taps(), piece.outputs.size, start, prefetch);
      }
    });
    return finite;
  }

 private:
  // Queues what the next product stages.
  Prefetch* look_ahead(Index box_index, const WeightPiece& piece, Range slice) {
    const bool last_slice = slice.end() == piece.inputs.end();
    const Box box =
        tiling_.grid[std::min(box_index + (last_slice ? 1 : 0), tiling_.reduction.boxes - 1)];
    lookahead_.clear();
    if (last_slice)
      lookahead_.add(correlation_.output, box_region(piece.groups, piece.outputs, box));
    tiling_.halo.for_each_region(
        piece.groups, next_slice(slice, tiling_.slice, piece.inputs, piece.inputs), box,
        [&](const Region& region) { lookahead_.add(correlation_.input, region); });
    return lookahead_.spread_over(volume(box.size) * correlation_.taps() * slice.size *
                                  tiling_.job.lanes_for(piece.groups, piece.outputs) /
                                  kernels_.lanes);
  }

  // Where a weight's sum goes: the rows of an output channel are contiguous.
  void list_weights(const TileLayout& weights) {
    const std::vector<Step> taps =
        tiling_.halo.tap_offsets(correlation_, {}, tiling_.input, weights);
    rows_.reserve(tiling_.slice * taps.size());
    for (Index channel = 0; channel < tiling_.slice; ++channel) {
      const Index in_input = tiling_.input.offset(0, channel);
      for (const Step& tap : taps) {
        rows_.push_back(
            {in_input + tap.a, std::ssize(rows_) % tiling_.rows_at_once * kernels_.lanes});
      }
    }
    const Index unit = weights.blocking.channel_unit();
    const Index stride =
        tiling_.by_position() ? tiling_.rows_at_once * kernels_.lanes : weights.channel_stride;
    for (Index channel = 0; channel < tiling_.reduction.outputs.largest(); channel += unit) {
      columns_.push_back({output_.layout.offset(0, channel), channel / unit * stride});
    }
  }

  void list_steps(const Coordinates& size) {
    if (tiling_.by_position()) {
      zero_elements(output_.data, output_.layout.elements);
    } else {
      output_.layout.resize(size);
    }
    list_positions(size, scaled(tiling_.input.stride, tiling_.halo.advance()),
                   output_.layout.stride, tiling_.by_position() ? kernels_.lanes : 1, steps_);
    listed_size_ = size;
  }

  Tile stage_input(Range groups, Range slice, const Box& box) const {
    const View& view = correlation_.input;
    if (tiling_.input_in_place) {
      return Tile{tiling_.input, view.data}.from(groups.begin, slice.begin, box.origin);
    }
    const Tile tile{tiling_.input, scratch_[kInput]};
    tiling_.halo.for_each_region(
        groups, slice, box, [&](const Region& region) { load_tile(kernels_, view, region, tile); });
    return tile;
  }

  void add_bias(const WeightPiece& piece, const Coordinates& size) const {
    const Index channels = piece.outputs.size;
    if (!tiling_.by_position()) {
      return add_to_bias(kernels_, output_, volume(size), piece.groups.size, channels, piece.bias);
    }
    const Index vectors =
        steps_.back().b / kernels_.lanes + (steps_.back().b % kernels_.lanes != 0) + 1;
    const Tile lanes{TileLayout({.across_groups = true, .lanes = kernels_.lanes}, 1, channels,
                                {1, 1, 1, 1}, kernels_.dtype),
                     scratch_[kLaneSums]};
    for (Index group = 0; group < piece.groups.size; ++group) {
      zero_elements(lanes.data, lanes.layout.elements);
      add_to_bias(kernels_, output_.from(group, 0),
                  std::min(vectors, output_.layout.channel_stride / kernels_.lanes), 1, channels,
                  lanes);
      kernels_.add_lanes(lanes.data.data, piece.bias.at(group, 0).data, channels);
    }
  }

  bool multiply(Address input, Address output, const Tile& sums, Index rows, Index outputs,
                Start start, Prefetch* prefetch) const {
    Product product{.a = input.data,
                    .b = output.data,
                    .c = sums.data.data,
                    .rows = rows_.data(),
                    .row_count = rows,
                    .columns = columns_.data(),
                    .column_count = ceil_div(outputs, sums.layout.blocking.channel_unit()),
                    .steps = steps_.data(),
                    .step_count = std::ssize(steps_),
                    .a_has_lanes = tiling_.job.lanes != Lanes::channels,
                    .start = start,
                    .prefetch = prefetch};
    if (!tiling_.by_position()) {
      kernels_.multiply(product);
      return true;
    }
    const Address lane_sums = scratch_[kLaneSums];
    product.c = lane_sums.data;
    product.start = Start::zero;
    bool finite = true;
    for_each_slice({0, rows}, tiling_.rows_at_once, [&](Range some) {
      product.rows = rows_.data() + some.begin;
      product.row_count = some.size;
      kernels_.multiply(product);
      for (Index channel = 0; channel < outputs; ++channel) {
        finite &= kernels_.add_lanes((lane_sums + columns_[channel].out).data,
                                     (sums.at(0, channel) + some.begin).data, some.size);
      }
    });
    return finite;
  }

  const Tiling& tiling_;
  const Correlation& correlation_;
  const Kernels& kernels_;
  const Scratch& scratch_;
  Tile output_;
  Lookahead lookahead_;
  std::vector<Line> rows_, columns_;
  std::vector<Step> steps_;
  Coordinates listed_size_{};
};

Plan describe(const Job& job) {
  const Tiling tiling(job);
  Plan plan = describe_reduction(job, tiling.reduction);
  plan.tiles = tiling.grid.describe() + " positions, " + plan.tiles;
  return plan;
}

bool run(const Job& job, int threads) {
  const Tiling tiling(job);
  return run_reduction(job, tiling.reduction, threads, [&tiling](const Scratch& scratch) {
    return std::make_unique<Reducer>(tiling, scratch);
  });
}

}  // namespace

const Driver kDirectReduce = {describe, run};

}  // namespace tileconv::cpu
