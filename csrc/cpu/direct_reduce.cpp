// The weight gradient for any shape: a product whose steps are the positions of a box, whose rows
// are input channels and taps, and whose columns are output channels.
//
// With lanes across positions, each weight has a vector of sums, whose lanes are added up at the
// end of the box. Lanes beyond a row hold zeros of the output's gradient. Those would turn a NaN or
// an infinity beside them into a NaN, so such a result is refused.
#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/direct_tiles.h"
#include "cpu/reduce.h"
#include "cpu/zones.h"

namespace tileconv::cpu {
namespace {

// Beside kChunkSteps, the most input channels that are staged at once.
constexpr Index kSliceInputs = 160;
constexpr Index kSliceInputsOfGroups = 20;
// A product passes over the outputs once, so only this many of them count against L2.
constexpr Index kCachedOutputs = 160;
// The output channels of a piece, which are staged at once.
constexpr Index kMostOutputs = 256;
// With lanes across positions, a slice's vectors of sums stay in L2.
constexpr Index kMostSumVectors = 2048;
// Finer pieces would leave the register tile half empty.
constexpr Index kLeastRows = 12;

enum Buffer : std::uint8_t { kInput, kOutput, kLaneSums };

struct Tiling {
  explicit Tiling(const Job& job);

  const Job& job;
  const Correlation& correlation;
  Index slice = 1;         // Input channels that are staged together.
  Index rows_at_once = 1;  // In a product: all of a slice, unless they are vectors of sums.
  Reduction reduction;
  DirectTiles tiles;
  TileLayout output;
  std::vector<Box> reaches;
};

Tiling::Tiling(const Job& job)
    : job(job), correlation(job.correlation), reaches(reach_of_taps(correlation, job.lanes)) {
  const Index vector = job.kernels.lanes;
  const Index taps = correlation.taps();
  const Index group_unit = job.blocking().group_unit();
  const Index input_unit = input_blocking(job.lanes, vector, correlation.input).channel_unit();
  const Index most_inputs =
      std::min(kChunkSteps / taps, group_unit > 1 ? kSliceInputsOfGroups : kSliceInputs);
  slice = std::max<Index>(1, Split(correlation.input.channels, input_unit, most_inputs).largest());
  rows_at_once = job.by_position() ? std::min(slice * taps, kChunkSteps) : slice * taps;

  const Index output_unit = job.lanes == Lanes::channels ? vector : job.kernels.tile_columns;
  const Index most_outputs = job.by_position()
                                 ? std::min(kMostSumVectors / rows_at_once, kCachedOutputs)
                                 : kMostOutputs / group_unit;
  reduction.taps = {correlation.axes[0].taps, correlation.axes[1].taps, correlation.axes[2].taps};
  reduction.groups = groups_together(job);
  split_weights(job, output_unit, most_outputs, round_up(ceil_div(kLeastRows, taps), input_unit),
                std::numeric_limits<Index>::max(), reduction);

  const Index outputs = reduction.outputs.largest();
  tiles =
      DirectTiles(job, {reduction.groups.largest(), slice, std::min(outputs, kCachedOutputs), true},
                  wanted_chunks(job, reduction));
  output = tiles.output_layout(outputs);
  reduction.boxes = tiles.grid.count();
  reduction.buffers = {tiles.input.elements, output.elements,
                       job.by_position() ? outputs * rows_at_once * vector : 0};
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
    if (tiling.job.by_position()) zero_elements(scratch[kInput], tiling.tiles.input.elements);
  }

  bool add(Index box_index, const WeightPiece& piece, Start start) override {
    const Box box = tiling_.tiles.grid[box_index];
    if (columns_.empty()) list_columns(piece.weights.layout);
    if (box.size != listed_size_) list_steps(box.size);
    load_tile(kernels_, correlation_.output, box_region(piece.groups, piece.outputs, box), output_);
    if (piece.bias.data) add_bias(piece, box.size);
    if (tiling_.job.by_position() && start == Start::zero) {
      zero_planes(piece.weights, piece.groups.size, piece.outputs.size,
                  piece.inputs.size * correlation_.taps());
    }
    bool finite = true;
    for_each_slice(piece.inputs, tiling_.slice, [&](Range slice) {
      const Tile input = tiling_.tiles.stage_input(piece.groups, slice, box, scratch_[kInput]);
      const Tile sums = piece.weights.from(0, 0, {slice.begin - piece.inputs.begin});
      if (std::ssize(rows_) != slice.size * correlation_.taps()) list_rows(slice.size);
      Prefetch* prefetch = look_ahead(box_index, piece, slice);
      const Index group_unit = output_.layout.blocking.group_unit();
      for (Index group = 0; group < piece.groups.size; group += group_unit) {
        const bool slides = tiling_.tiles.slides();
        const Product product{
            .a = input.at(group, 0).data,
            .b = output_.at(group, 0).data,
            .c = sums.at(group, 0).data,
            .rows = rows_.data(),
            .row_count = std::ssize(rows_),
            .columns = columns_.data(),
            .column_count = ceil_div(piece.outputs.size, sums.layout.blocking.channel_unit()),
            .steps = steps_.data(),
            .step_count = std::ssize(steps_),
            .a_has_lanes = tiling_.job.lanes != Lanes::channels,
            .row_run = slides ? correlation_.axes[2].taps : 1,
            .step_run = slides ? box.size[kWidth] : 1,
            .start = start,
            .prefetch = prefetch};
        if (tiling_.job.by_position()) {
          finite &= multiply_and_add_lanes(product, sums.from(group, 0));
        } else if (tiling_.reaches.empty()) {
          kernels_.multiply(product);
        } else {
          multiply_tap_by_tap(product, box);
        }
      }
    });
    return finite;
  }

 private:
  // Queues what the next product stages.
  Prefetch* look_ahead(Index box_index, const WeightPiece& piece, Range slice) {
    const bool last_slice = slice.end() == piece.inputs.end();
    const Box box =
        tiling_.tiles.grid[std::min(box_index + (last_slice ? 1 : 0), tiling_.reduction.boxes - 1)];
    lookahead_.clear();
    if (last_slice)
      lookahead_.add(correlation_.output, box_region(piece.groups, piece.outputs, box));
    const Range next = next_slice(slice, tiling_.slice, piece.inputs, piece.inputs);
    tiling_.tiles.look_ahead_at_input(piece.groups, next, box, lookahead_);
    return lookahead_.spread_over(volume(box.size) * correlation_.taps() * slice.size *
                                  tiling_.job.lanes_for(piece.groups, piece.outputs) /
                                  kernels_.lanes);
  }

  // Where a weight's sum goes: the rows of an output channel are contiguous.
  void list_rows(Index channels) {
    const TileLayout& input = tiling_.tiles.input;
    const std::vector<Step> taps = tiling_.tiles.halo.tap_offsets(correlation_, {}, input, {});
    // The rows of a register tile should share their cache lines. So in a tile of channel blocks,
    // each tap takes the channels of a block in turn.
    const Index together = tiling_.reaches.empty() ? input.blocking.channel_unit() : 1;
    rows_.clear();
    for_each_slice({0, channels}, together, [&](Range block) {
      for (Index tap = 0; tap < std::ssize(taps); ++tap) {
        for (Index channel = block.begin; channel < block.end(); ++channel) {
          const Index row = channel * std::ssize(taps) + tap;
          rows_.push_back({input.offset(0, channel) + taps[tap].a,
                           row % tiling_.rows_at_once * kernels_.lanes});
        }
      }
    });
  }

  void list_columns(const TileLayout& weights) {
    const Index unit = weights.blocking.channel_unit();
    const Index stride =
        tiling_.job.by_position() ? tiling_.rows_at_once * kernels_.lanes : weights.channel_stride;
    for (Index channel = 0; channel < tiling_.reduction.outputs.largest(); channel += unit) {
      columns_.push_back({output_.layout.offset(0, channel), channel / unit * stride});
    }
  }

  void list_steps(const Coordinates& size) {
    if (tiling_.job.by_position()) {
      zero_elements(output_.data, output_.layout.elements);
    } else {
      output_.layout.resize(size);
    }
    tiling_.tiles.list(size, output_.layout.stride, steps_);
    listed_size_ = size;
  }

  void add_bias(const WeightPiece& piece, const Coordinates& size) const {
    const Index channels = piece.outputs.size;
    if (!tiling_.job.by_position()) {
      return add_to_bias(kernels_, output_, size, piece.groups.size, channels, piece.bias);
    }
    // The gaps between the rows hold zeros, so whole vectors cover each plane.
    const Index vector = kernels_.lanes;
    const Index vectors =
        std::min(ceil_div(steps_.back().b, vector) + 1, output_.layout.channel_stride / vector);
    const Address lanes = scratch_[kLaneSums];
    for (Index group = 0; group < piece.groups.size; ++group) {
      zero_elements(lanes, channels * vector);
      for (Index channel = 0; channel < channels; ++channel) {
        kernels_.add_rows(output_.at(group, channel).data, vectors, vector,
                          (lanes + channel * vector).data, 1);
      }
      kernels_.add_lanes(lanes.data, piece.bias.at(group, 0).data, channels);
    }
  }

  // Each tap sums over just the positions that it reaches.
  void multiply_tap_by_tap(const Product& whole, const Box& box) {
    const Index taps = correlation_.taps();
    for (Index tap = 0; tap < taps; ++tap) {
      const Box part = part_of(box, tiling_.reaches[tap]);
      tiling_.tiles.list(part.size, output_.layout.stride, steps_of_tap_);
      const Step first{tiling_.tiles.input_offset(part.origin),
                       dot(part.origin, output_.layout.stride)};
      for (Step& step : steps_of_tap_) step = {step.a + first.a, step.b + first.b};
      rows_of_tap_.clear();
      for (Index row = tap; row < whole.row_count; row += taps) rows_of_tap_.push_back(rows_[row]);
      Product product = whole;
      product.rows = rows_of_tap_.data();
      product.row_count = std::ssize(rows_of_tap_);
      product.steps = steps_of_tap_.data();
      product.step_count = std::ssize(steps_of_tap_);
      kernels_.multiply(product);
    }
  }

  bool multiply_and_add_lanes(Product product, const Tile& sums) const {
    const Address lane_sums = scratch_[kLaneSums];
    product.c = lane_sums.data;
    product.start = Start::zero;
    bool finite = true;
    for_each_slice({0, product.row_count}, tiling_.rows_at_once, [&](Range some) {
      product.rows = rows_.data() + some.begin;
      product.row_count = some.size;
      kernels_.multiply(product);
      for (Index channel = 0; channel < product.column_count; ++channel) {
        const Address vectors = lane_sums + columns_[channel].out;
        finite &= kernels_.all_finite(vectors.data, some.size);
        kernels_.add_lanes(vectors.data, (sums.at(0, channel) + some.begin).data, some.size);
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
  std::vector<Line> rows_, columns_, rows_of_tap_;
  std::vector<Step> steps_, steps_of_tap_;
  Coordinates listed_size_{};
};

Plan describe(const Job& job) {
  const Tiling tiling(job);
  Plan plan = describe_reduction(job, tiling.reduction);
  plan.tiles = tiling.tiles.grid.describe() + " positions, " + plan.tiles;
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
