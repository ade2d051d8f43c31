// The weight gradient by Winograd's method. For each point, a product sums over the squares of a
// round. Its result is transformed back at once and added to the weights, so that the sums that a
// task keeps are no larger than those of the direct method.
#include <algorithm>
#include <vector>

#include "cpu/driver/ordered_sums.h"
#include "cpu/winograd/flat_search.h"
#include "cpu/winograd/tiles.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

// The steps of a product, over which its transform back is spread. A wide planar map gets more, so
// that a box can span its rows.
constexpr Index kMostRows = 72;
constexpr Index kMostPlanarRows = 112;
// Few channels have little to transform back, so their rounds shrink until their points stay in L2.
constexpr Index kRowsPerChannel = 2;
constexpr Index kPointBytes = 384 << 10;
// Each share of the weights transforms its channels anew, so shares are as large as scratch allows.
constexpr Index kInputPointBytes = 3 << 20;
constexpr Index kMostOutputs = 1024;
// The rows of a product, whose results stay in L2.
constexpr Index kBlockTerms = 48;
constexpr Index kNarrowBlock = 32;

// The products of the weights are made once the tiles are transformed.
enum Buffer : std::uint8_t { kStaging, kWeightPoints = kStaging, kInputPoints, kOutputPoints };

Index depth_taps(const Job& job) { return job.correlation.axes[0].taps; }

// Beside a thin input, one register tile: its points then leave room in L2 for longer rounds.
Index choose_oc_block(const Job& job, const Squares& shape, Index outputs) {
  const Index width = job.kernels.tile_columns * job.kernels.lanes;
  const bool thin = job.correlation.input.channels * shape.parts() <= width;
  return thin ? Split(outputs, job.kernels.lanes, width).largest() : job.block_of(outputs);
}

Index choose_rows(const Job& job, const Squares& shape) {
  const Correlation& correlation = job.correlation;
  const Index inputs = round_up(correlation.input.channels * shape.parts(), job.kernels.lanes);
  const Index outputs = round_up(correlation.output.channels, job.kernels.lanes);
  const Index held = inputs + choose_oc_block(job, shape, outputs);
  const Index cached = kPointBytes / (kPoints * held * job.element_bytes());
  Index most = kMostRows;
  if (correlation.planar() && shape.parts() == 1)
    most = std::clamp(2 * shape.extents[kWidth], most, kMostPlanarRows);
  if (depth_taps(job) > 1) most = kMostPlanarRows;  // The halo along the depth wants large boxes.
  return std::min(most,
                  std::max(cached, kRowsPerChannel * std::min(inputs * depth_taps(job), outputs)));
}

Reduction choose_shares(const Job& job, const Squares& shape, Index rows) {
  Reduction reduction{.taps = {depth_taps(job), shape.taps * shape.axes[0].stride(),
                               shape.taps * shape.axes[1].stride()},
                      .groups = groups_of_tasks(job)};
  const Index depth_halo = depth_taps(job) > 1 ? 2 : 1;  // It about doubles the squares.
  const Index channel_bytes = kPoints * std::min(rows, volume(shape.extents) * shape.sheets()) *
                              shape.parts() * reduction.groups.largest() * job.element_bytes() *
                              depth_halo;
  const Index lanes = job.kernels.lanes;
  split_weights(job, lanes, kMostOutputs, lanes, kInputPointBytes / channel_bytes, reduction);
  return reduction;
}

// What depends on the shape alone, and so fixes the order of the sums.
struct Tiling {
  const Job& job;
  const Squares shape = *squares_of(job);
  const Index rows = choose_rows(job, shape);
  const Reduction shares = choose_shares(job, shape, rows);
  const Index chunks = wanted_chunks(job, shares);
  const WinogradTiles tiles{job, shape, rows, chunks};
  const Split rounds{tiles.boxes(), 1,
                     std::min(rows / tiles.output_rows(), tiles.boxes() / chunks)};
};

// How a thread lays out shares of at most these channels.
struct Blocks {
  const Tiling& tiling;
  const Index inputs, outputs;
  const Job& job = tiling.job;
  const Index terms = depth_taps(job) * tiling.shape.parts();  // Of each input channel.
  const Index ic_block = Split(inputs, job.kernels.lanes, kBlockTerms / terms).largest();
  // Shares are cut finer for many threads, each of which may keep only a little scratch.
  const bool is_cut = 2 * inputs <= tiling.shares.inputs.largest() && inputs <= 2 * kNarrowBlock;
  const Index oc_block = is_cut ? Split(outputs, job.kernels.lanes, kNarrowBlock).largest()
                                : choose_oc_block(job, tiling.shape, outputs);
  const PointLayout input = tiling.tiles.input_points(tiling.rounds.largest(), ic_block);
  const PointLayout output = tiling.tiles.output_points(tiling.rounds.largest(), oc_block);
  // A point's products are [term][input channel][output channel].
  const Index row_stride = round_up(oc_block, job.kernels.lanes);
  const Index point_stride = staggered(terms * ic_block * row_stride, job.kernels.dtype);

  BufferSizes buffers() const {
    return {std::max(tiling.tiles.staged_elements(inputs, outputs), kPoints * point_stride),
            input.elements(inputs), output.elements(1)};
  }

  // For each kind of point, channel by channel: where a term is in the input's row, and its result.
  std::array<SquareLists::List, kPointKinds> list_terms() const {
    std::array<SquareLists::List, kPointKinds> lists;
    const Squares& shape = tiling.shape;
    for (int kind = 0; kind < kPointKinds; ++kind) {
      for (Index channel = 0; channel < ic_block; ++channel) {
        for (Index term = 0; term < terms; ++term) {
          const Index part = term % shape.parts();
          (shape.needs_part(kind, part) ? lists[kind].needed : lists[kind].spare)
              .push_back({tiling.tiles.rows_to_depth_tap(term / shape.parts()) * input.row_stride +
                              part * input.part_stride + channel,
                          (term * ic_block + channel) * row_stride});
        }
      }
    }
    return lists;
  }
};

class Reducer final : public BoxReducer {
 public:
  Reducer(const Blocks& blocks, const Views& views, const Scratch& scratch)
      : blocks_(blocks), views_(views), scratch_(scratch) {}

  bool add(Index round, const WeightShare& share, Start start) override {
    const Range boxes = tiling_.rounds[round];
    squares_.update(tiles_, boxes, input_, output_);
    for (Index i = 0; i < boxes.size; ++i) {
      tiles_.expand_input(views_.input, {boxes.begin + i, share.groups, share.inputs},
                          scratch_[kStaging],
                          Points{input_, scratch_[kInputPoints]}.from(i * tiles_.input_rows()));
    }
    bool finite = true;
    for_each_block(share.outputs, blocks_.oc_block, [&](Range outputs) {
      const Index first = outputs.begin - share.outputs.begin;
      for (Index i = 0; i < boxes.size; ++i) {
        tiles_.expand_output(
            views_.output, {boxes.begin + i, share.groups, outputs}, scratch_[kStaging],
            Points{output_, scratch_[kOutputPoints]}.from(i * tiles_.output_rows()),
            share.bias.data ? share.bias.from(0, first) : share.bias);
      }
      const Index columns = ceil_div(outputs.size, kernels_.lanes);
      Prefetch* prefetch = prefetch_next(round, share, outputs);
      for (Index group = 0; group < share.groups.size; ++group) {
        for_each_block({0, share.inputs.size}, blocks_.ic_block, [&](Range inputs) {
          multiply(group, inputs, columns, prefetch);
          finite &= contract(share.weights.from(group, first, {inputs.begin}), inputs.size, columns,
                             start);
        });
      }
    });
    return finite;
  }

 private:
  // Queues what the next oc_block stages.
  Prefetch* prefetch_next(Index round, const WeightShare& share, Range outputs) {
    const bool last = outputs.end() == share.outputs.end();
    const Range boxes =
        tiling_.rounds[std::min(round + (last ? 1 : 0), tiling_.rounds.pieces() - 1)];
    const Range next = next_block(outputs, blocks_.oc_block, share.outputs, share.outputs);
    queue_.clear();
    for (Index box = boxes.begin; box < boxes.end(); ++box) {
      if (last) tiles_.prefetch_input(views_.input, {box, share.groups, share.inputs}, queue_);
      tiles_.prefetch_output(views_.output, {box, share.groups, next}, queue_);
    }
    return queue_.spread_over(kPoints * boxes.size * tiles_.output_rows() * share.inputs.size *
                              blocks_.terms * tiling_.job.padded_channels(share.groups, outputs) /
                              kernels_.lanes);
  }

  void multiply(Index group, Range inputs, Index columns, Prefetch* prefetch) const {
    const Points a = Points{input_, scratch_[kInputPoints]}
                         .at_channel(inputs.begin)
                         .from(0, group * input_.group_stride);
    const Points b = Points{output_, scratch_[kOutputPoints]}.from(0, group * output_.group_stride);
    PanelProduct product{.columns = columns,
                         .a_step = input_.row_stride,
                         .b_step = output_.row_stride,
                         .next_a_elements = input_.point_stride,
                         .prefetch = prefetch};
    for (Index point = 0; point < kPoints; ++point) {
      const SquareLists::List& terms = terms_[kind_of(point)];
      const std::vector<StepRun>& steps = squares_.of(point).runs;
      const Index needed = std::ssize(terms.needed) / blocks_.ic_block;
      const Index spare = blocks_.terms - needed;
      product.a = a.of(point).data;
      product.b = b.of(point).data;
      product.next_a = a.of(point + 1).data;
      product.next_b = b.of((point + 1) % kPoints).data;
      product.c = (scratch_[kWeightPoints] + point * blocks_.point_stride).data;
      product.rows = terms.needed.data();
      product.row_count = inputs.size * needed;
      product.runs = steps.data();
      product.run_count = std::ssize(steps);
      kernels_.multiply_panels(product);
      zero_rows(kernels_, product, terms.spare.data(), inputs.size * spare);
    }
  }

  bool contract(const Tile& sums, Index channels, Index columns, Start start) const {
    const Squares& shape = tiling_.shape;
    const Coordinates& stride = sums.layout.stride;
    bool finite = true;
    for (Index term = 0; term < blocks_.terms; ++term) {
      const Index part = term % shape.parts();
      const Coordinates corner{0, term / shape.parts(), shape.part_along(part, 0),
                               shape.part_along(part, 1)};
      const Address points = scratch_[kWeightPoints] + term * blocks_.ic_block * blocks_.row_stride;
      finite &= kernels_.weight_transforms[shape.taps].contract(
          {.items = columns,
           .blocks = channels,
           .squares = {(sums.data + dot(corner, stride)).data, sums.layout.channel_stride,
                       stride[0]},
           .row_stride = stride[2] * shape.axes[0].stride(),
           .column_stride = stride[kWidth] * shape.axes[1].stride(),
           .points = {points.data, kernels_.lanes, blocks_.row_stride},
           .point_stride = blocks_.point_stride,
           .start = start});
    }
    return finite;
  }

  const Blocks blocks_;
  const Views& views_;
  const Scratch& scratch_;
  const Tiling& tiling_ = blocks_.tiling;
  const WinogradTiles& tiles_ = tiling_.tiles;
  const Kernels& kernels_ = tiling_.job.kernels;
  const PointLayout& input_ = blocks_.input;
  const PointLayout& output_ = blocks_.output;
  const std::array<SquareLists::List, kPointKinds> terms_ = blocks_.list_terms();
  SquareLists squares_;
  PrefetchQueue queue_;
};

class WinogradReduce final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override {
    return sums_.describe(tiling_.tiles.describe(tiling_.rounds.largest()));
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override {
    const Views views = job_.views(operands);
    return reaches_every_tap(job_, views) &&
           sums_.run(
               views.weights, views.bias, team, [&](const Scratch& scratch, const Reduction& cut) {
                 return std::make_unique<Reducer>(
                     Blocks{tiling_, cut.inputs.largest(), cut.outputs.largest()}, views, scratch);
               });
  }

 private:
  Reduction reduction() const {
    Reduction whole = tiling_.shares;
    whole.boxes = tiling_.rounds.pieces();
    whole.buffers_for = [this](Index inputs, Index outputs) {
      return Blocks{tiling_, inputs, outputs}.buffers();
    };
    return whole;
  }

  const Tiling tiling_{job_};
  const OrderedSums sums_{job_, reduction()};
};

}  // namespace

const Implementation kWinogradReduce = {estimate_winograd, make_driver<WinogradReduce>};

}  // namespace tileconv::cpu
