// The weight gradient for any shape: a product whose steps are the positions of a box, whose rows
// are input channels and taps, and whose columns are output channels. A Reducer stages the tiles,
// and each of its three kinds multiplies them in its own way.
#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/direct/direct.h"
#include "cpu/direct/padding_regions.h"
#include "cpu/direct/sparsity.h"
#include "cpu/direct/tiles.h"
#include "cpu/driver/ordered_sums.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// Further bounds of an ic_block. Whole positions are read in order.
constexpr Index kMostInputs = 256;
constexpr Index kMostInputsOfGroups = 20;
// The output channels of a share, which are staged at once.
constexpr Index kMostOutputs = 256;
// With vectors across positions, the vectors of sums of a product stay in L2.
constexpr Index kMostSumVectors = 2048;
// Finer shares would leave the register tile half empty.
constexpr Index kLeastRows = 12;

enum Buffer : std::uint8_t { kInput, kOutput, kLaneSums };

Index choose_ic_block(const Job& job) {
  const Index of_layout = job.correlation.planar() ? kMostPlanes : kMostInputs;
  const Index most = std::min(kBlockSteps / job.correlation.taps(),
                              job.blocking().across_groups ? kMostInputsOfGroups : of_layout);
  const Split blocks(job.correlation.input.channels, input_blocking(job).channel_unit(), most);
  return std::max<Index>(1, blocks.largest());
}

struct Tiling {
  const Job& job;
  const Index taps = job.correlation.taps();
  const Sparsity sparsity = sparsity_of(job);
  const Index ic_block = choose_ic_block(job);
  // In a product: all of an ic_block, unless they are vectors of sums.
  const Index rows_at_once =
      job.by_position() ? std::min(ic_block * taps, kBlockSteps) : ic_block * taps;
  const Reduction shares = choose_shares();
  const Index outputs = shares.outputs.largest();
  // A product passes over the outputs once, so some planes of them are left out of L2's budget.
  const Index cached_outputs = job.correlation.planar() ? std::min(outputs, kMostPlanes) : outputs;
  const DirectTiles tiles{
      job, {shares.groups.largest(), ic_block, cached_outputs}, wanted_chunks(job, shares)};
  // If one register tile reads whole positions, its steps pass through the tensor in order.
  const bool output_in_place = job.vectors == VectorAxis::channels &&
                               tiles.usable_in_place(job.correlation.output) &&
                               job.correlation.output.groups * job.correlation.output.channels <=
                                   job.kernels.tile_columns * job.kernels.lanes;
  const TileLayout output = output_in_place ? TileLayout(job.blocking(), job.correlation.output)
                                            : tiles.output_layout(outputs);
  const std::vector<Box> reaches =
      reach_of_taps(job.correlation, choose_padding_axes(job).axes, {});

  Reduction choose_shares() const {
    const Index output_unit = sparsity.block.value_or(
        job.vectors == VectorAxis::channels ? job.kernels.lanes : job.kernels.tile_columns);
    const Index most_outputs = job.by_position()
                                   ? std::min(kMostSumVectors / rows_at_once, kMostPlanes)
                                   : kMostOutputs / job.blocking().group_unit();
    const Index input_unit =
        round_up(ceil_div(kLeastRows, taps), input_blocking(job).channel_unit());
    Reduction reduction{.taps = job.problem.extents(&Axis::kernel), .groups = groups_together(job)};
    split_weights(job, output_unit, most_outputs, input_unit, std::numeric_limits<Index>::max(),
                  reduction);
    return reduction;
  }

  Reduction reduction() const {
    Reduction whole = shares;
    whole.boxes = tiles.grid().count();
    whole.buffers = {tiles.input().elements, output.elements,
                     job.by_position() ? outputs * rows_at_once * job.kernels.lanes : 0};
    return whole;
  }
};

// The plain kind: one product sums over a whole box.
class Reducer : public BoxReducer {
 public:
  Reducer(const Tiling& tiling, const Views& views, const Scratch& scratch)
      : tiling_(tiling), views_(views), scratch_(scratch) {}

  bool add(Index box_index, const WeightShare& share, Start start) final {
    const Box box = tiles_.grid()[box_index];
    if (share.inputs.size == 0 && sum_bias_in_place(share, box)) return true;
    if (columns_.empty()) list_columns(share.weights.layout);
    if (box.size != listed_size_) {
      listed_size_ = box.size;
      if (!tiling_.output_in_place) fit_output_tile();
      tiles_.list(box.size, output_.layout.stride, steps_);
    }
    if (tiling_.output_in_place) {
      note("gradient in place");
      output_ = Tile{tiling_.output, views_.output.data}.from(share.groups.begin,
                                                              share.outputs.begin, box.origin);
    } else {
      load_tile(kernels_, views_.output, box_region(share.groups, share.outputs, box), output_);
    }
    if (share.bias.data) add_bias(share);
    const Blocking blocks = tiling_.job.blocking();
    const bool slides = tiles_.has_sliding_window();
    bool finite = true;
    for_each_block(share.inputs, tiling_.ic_block, [&](Range inputs) {
      const Tile input =
          tiles_.stage_input(views_.input, share.groups, inputs, box, scratch_[kInput]);
      const Tile sums = share.weights.from(0, 0, {inputs.begin - share.inputs.begin});
      if (std::ssize(rows_) != inputs.size * tiling_.taps) list_rows(inputs.size);
      Product product{.rows = rows_.data(),
                      .row_count = std::ssize(rows_),
                      .columns = columns_.data(),
                      .column_count = ceil_div(share.outputs.size, blocks.channel_unit()),
                      .steps = steps_.data(),
                      .step_count = std::ssize(steps_),
                      .a_has_lanes = tiling_.job.vectors != VectorAxis::channels,
                      .row_run = slides ? tiling_.job.correlation.axes[2].taps : 1,
                      .step_run = slides ? box.size[kWidth] : 1,
                      .start = start,
                      .prefetch = prefetch_next(box_index, share, inputs),
                      .zeros = tiling_.sparsity.zeros};
      for (Index group = 0; group < share.groups.size; group += blocks.group_unit()) {
        product.a = input.at(group, 0).data;
        product.b = output_.at(group, 0).data;
        product.c = sums.at(group, 0).data;
        finite &= multiply(product, sums.from(group, 0), box);
      }
    });
    return finite;
  }

 protected:
  virtual bool multiply(const Product& product, const Tile& /*sums*/, const Box& /*box*/) {
    kernels_.multiply(product);
    return true;
  }
  // For a pass that has nothing else to do with the output's gradient. False if it must be staged.
  virtual bool sum_bias_in_place(const WeightShare& /*share*/, const Box& /*box*/) const {
    return false;
  }
  virtual void fit_output_tile() { output_.layout.resize(listed_size_); }
  virtual void add_bias(const WeightShare& share) const {
    add_to_bias(kernels_, output_, listed_size_, share.groups.size, share.outputs.size, share.bias);
  }
  // From one column's results to the next one's.
  virtual Index column_stride(const TileLayout& sums) const { return sums.channel_stride; }
  // The rows of a register tile should share their cache lines. So each tap takes this many
  // channels in turn.
  virtual Index channels_together() const { return tiles_.input().blocking.channel_unit(); }

  const Tiling& tiling_;
  const Views& views_;
  const Scratch& scratch_;
  const DirectTiles& tiles_ = tiling_.tiles;
  const Kernels& kernels_ = tiling_.job.kernels;
  Tile output_{tiling_.output, scratch_[kOutput]};
  std::vector<Step> steps_;

 private:
  // Queues what the next product stages.
  Prefetch* prefetch_next(Index box_index, const WeightShare& share, Range inputs) {
    const bool last = inputs.end() == share.inputs.end();
    const Box box = tiles_.grid()[std::min(box_index + (last ? 1 : 0), tiles_.grid().count() - 1)];
    prefetch_.clear();
    if (last) prefetch_.add(views_.output, box_region(share.groups, share.outputs, box));
    const Range next = next_block(inputs, tiling_.ic_block, share.inputs, share.inputs);
    tiles_.prefetch_input(views_.input, share.groups, next, box, prefetch_);
    return prefetch_.spread_over(volume(box.size) * tiling_.taps * inputs.size *
                                 tiling_.job.padded_channels(share.groups, share.outputs) /
                                 kernels_.lanes);
  }

  // Where a weight's sum goes: the rows of an output channel are contiguous.
  void list_rows(Index channels) {
    const TileLayout& input = tiles_.input();
    const std::vector<Step> taps =
        tiles_.halo().tap_offsets(tiling_.job.correlation, {}, input, {});
    rows_.clear();
    for_each_block({0, channels}, channels_together(), [&](Range block) {
      for (Index tap = 0; tap < std::ssize(taps); ++tap) {
        for (Index channel = block.begin; channel < block.end(); ++channel) {
          const Index row = channel * std::ssize(taps) + tap;
          rows_.push_back({input.offset(0, channel) + taps[tap].a,
                           row % tiling_.rows_at_once * kernels_.lanes});
        }
      }
    });
  }

  void list_columns(const TileLayout& sums) {
    const Index unit = sums.blocking.channel_unit();
    for (Index channel = 0; channel < tiling_.outputs; channel += unit) {
      columns_.push_back({output_.layout.offset(0, channel), channel / unit * column_stride(sums)});
    }
  }

  PrefetchQueue prefetch_;
  std::vector<Line> rows_, columns_;
  Coordinates listed_size_{};
};

// Each run of taps sums over just the positions that it reaches: see padding_regions.h.
class TapByTapReducer final : public Reducer {
 public:
  using Reducer::Reducer;

 private:
  // So the rows of each run of taps come together.
  Index channels_together() const override { return tiling_.ic_block; }

  bool multiply(const Product& whole, const Tile& /*sums*/, const Box& box) override {
    note("tap by tap");
    Product product = whole;
    product.row_count /= std::ssize(tiling_.reaches);
    for (const Box& reach : tiling_.reaches) {
      const Box part = part_of(box, reach);
      tiles_.list(part.size, output_.layout.stride, steps_of_part_);
      product.a = (Address(whole.a, kernels_.dtype) + tiles_.input_offset(part.origin)).data;
      product.b = (Address(whole.b, kernels_.dtype) + dot(part.origin, output_.layout.stride)).data;
      product.steps = steps_of_part_.data();
      product.step_count = std::ssize(steps_of_part_);
      if (product.step_count > 0 || product.start == Start::zero) kernels_.multiply(product);
      product.rows += product.row_count;
    }
    return true;
  }

  std::vector<Step> steps_of_part_;
};

// With vectors across positions, each weight has a vector of sums, whose lanes are added up at the
// end of the box. Lanes beyond a row hold zeros of the output's gradient. Those would turn a NaN or
// an infinity beside them into a NaN, so such a result is refused.
class LaneReducer final : public Reducer {
 public:
  LaneReducer(const Tiling& tiling, const Views& views, const Scratch& scratch)
      : Reducer(tiling, views, scratch) {
    // Spare lanes read what an earlier box left, which is harmless, but not what another call did.
    zero_elements(scratch[kInput], tiles_.input().elements);
  }

 private:
  void fit_output_tile() override { zero_elements(output_.data, output_.layout.elements); }
  Index column_stride(const TileLayout& /*sums*/) const override {
    return tiling_.rows_at_once * kernels_.lanes;
  }

  bool sum_bias_in_place(const WeightShare& share, const Box& box) const override {
    const View& output = views_.output;
    Coordinates size = box.size, stride = output.stride;
    if (!share.bias.data || !tiling_.job.has_compute_type() || stride[kWidth] != 1 ||
        size[kWidth] % kernels_.lanes != 0)
      return false;
    note("bias in place");
    size[kWidth] /= kernels_.lanes;
    stride[kWidth] = kernels_.lanes;
    const Tile planes = Tile{{Blocking{}, output}, output.data}.from(
        share.groups.begin, share.outputs.begin, box.origin);
    add_planes(share, [&](Index group, Index channel, Address sum) {
      kernels_.add_box(planes.at(group, channel).data, size.data(), stride.data(), sum.data);
    });
    return true;
  }

  // The gaps between the rows hold zeros, so whole vectors cover each plane.
  void add_bias(const WeightShare& share) const override {
    const Index lanes = kernels_.lanes;
    const Index vectors =
        std::min(ceil_div(steps_.back().b, lanes) + 1, output_.layout.channel_stride / lanes);
    add_planes(share, [&](Index group, Index channel, Address sum) {
      kernels_.add_rows(output_.at(group, channel).data, vectors, lanes, sum.data, 1);
    });
  }

  template <class AddPlane>
  void add_planes(const WeightShare& share, AddPlane add_plane) const {
    const Index channels = share.outputs.size;
    for (Index group = 0; group < share.groups.size; ++group) {
      zero_elements(lane_sums_, channels * kernels_.lanes);
      for (Index channel = 0; channel < channels; ++channel) {
        add_plane(group, channel, lane_sums_ + channel * kernels_.lanes);
      }
      kernels_.add_lanes(lane_sums_.data, share.bias.at(group, 0).data, channels);
    }
  }

  bool multiply(const Product& whole, const Tile& sums, const Box& /*box*/) override {
    if (whole.start == Start::zero) zero_planes(sums, 1, whole.column_count, whole.row_count);
    Product product = whole;
    product.c = lane_sums_.data;
    product.start = Start::zero;
    bool finite = true;
    for_each_block({0, whole.row_count}, tiling_.rows_at_once, [&](Range rows) {
      product.rows = whole.rows + rows.begin;
      product.row_count = rows.size;
      kernels_.multiply(product);
      for (Index channel = 0; channel < product.column_count; ++channel) {
        const Address vectors = lane_sums_ + whole.columns[channel].out;
        finite &= kernels_.all_finite(vectors.data, rows.size);
        kernels_.add_lanes(vectors.data, (sums.at(0, channel) + rows.begin).data, rows.size);
      }
    });
    return finite;
  }

  const Address lane_sums_ = scratch_[kLaneSums];
};

class DirectReduce final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override {
    return sums_.describe(tiling_.tiles.grid().describe() + " positions");
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override {
    const Views views = job_.views(operands);
    const auto make_reducer = [&](const Scratch& scratch,
                                  const Reduction&) -> std::unique_ptr<BoxReducer> {
      if (job_.by_position()) return std::make_unique<LaneReducer>(tiling_, views, scratch);
      if (tiling_.reaches.empty()) return std::make_unique<Reducer>(tiling_, views, scratch);
      return std::make_unique<TapByTapReducer>(tiling_, views, scratch);
    };
    return sums_.run(views.weights, views.bias, team, make_reducer);
  }

 private:
  const Tiling tiling_{job_};
  const OrderedSums sums_{job_, tiling_.reduction()};
};

}  // namespace

const Implementation kDirectReduce = {estimate_direct, make_driver<DirectReduce>};

}  // namespace tileconv::cpu
