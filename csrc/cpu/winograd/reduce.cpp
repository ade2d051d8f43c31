// The weight gradient by Winograd's method. For each point, a product sums over the squares of a
// box. Its result is transformed back at once and added to the weights, so that the sums that a
// task keeps are no larger than those of the direct method.
#include <algorithm>
#include <vector>

#include "cpu/driver/ordered_sums.h"
#include "cpu/winograd/points.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

// The steps of a product, over which its transform back is spread.
constexpr Index kMostSquares = 112;
// Few channels have little to transform back, so their boxes shrink until their points stay in L2.
constexpr Index kLeastSquaresPerChannel = 2;
constexpr Index kPointBytes = 512 << 10;
// Each piece of the weights transforms its channels anew, so pieces are as large as scratch allows.
constexpr Index kInputPointBytes = 5 << 19;
constexpr Index kMostOutputs = 1024;
// The rows of a product, whose results stay in L2.
constexpr Index kBlockTerms = 72;

enum Buffer : std::uint8_t { kStaging, kInputPoints, kOutputPoints, kWeightPoints };

Index most_squares(const Job& job) {
  const Index inputs = job.correlation.input.channels;
  const Index outputs = job.correlation.output.channels;
  const Index lanes = job.padded_channels({0, split_groups(job).largest()}, {0, inputs + outputs});
  const Index cached = kPointBytes / (kPoints * lanes * job.element_bytes());
  return std::min(
      kMostSquares,
      std::max(cached, kLeastSquaresPerChannel * std::max({inputs, outputs, job.kernels.lanes})));
}

Reduction split_reduction(const Job& job) {
  const SquareShape shape = *square_shape(job.correlation);
  const Blocking blocks = job.blocking();
  Reduction reduction{.taps = {job.correlation.axes[0].taps, shape.taps * shape.parts[0],
                               shape.taps * shape.parts[1]},
                      .groups = split_groups(job)};
  const Index squares = std::min(most_squares(job), volume(shape.extents));
  const Index depth_halo = reduction.taps[0] > 1 ? 2 : 1;  // It about doubles the squares.
  const Index channel_bytes = kPoints * squares * shape.part_count() *
                              round_up(reduction.groups.largest(), blocks.group_unit()) *
                              job.element_bytes() * depth_halo;
  const Index unit = blocks.across_groups ? job.kernels.tile_columns : blocks.width;
  split_weights(job, unit, kMostOutputs, unit, kInputPointBytes / channel_bytes, reduction);
  return reduction;
}

struct Tiling {
  Tiling(const Job& job, Index squares)
      : job(job),
        reduction(split_reduction(job)),
        tiles(job, squares, wanted_chunks(job, reduction)),
        oc_block(job.block_of(job.correlation.output.channels)),
        ic_block(Split(reduction.inputs.largest(), 1, kBlockTerms / tiles.terms_per_channel())
                     .largest()),
        input(tiles.input_points(reduction.inputs.largest())),
        output(tiles.output_points(oc_block)),
        term_stride(ceil_div(oc_block, job.blocking().channel_unit()) * job.kernels.lanes),
        weight_point_stride(
            staggered(ic_block * tiles.terms_per_channel() * term_stride, job.kernels.dtype)) {
    reduction.boxes = tiles.boxes();
    reduction.buffers = {tiles.staged_elements(), input.elements(), output.elements(),
                         kPoints * weight_point_stride};
  }

  Index thread_bytes() const { return OrderedSums(job, reduction).thread_bytes(); }

  const Job& job;
  Reduction reduction;
  const WinogradTiles tiles;
  const Index oc_block, ic_block;
  const PointLayout input, output;
  // A point's products are [term][block of the slice][lane].
  const Index term_stride, weight_point_stride;
};

class Reducer final : public BoxReducer {
 public:
  Reducer(const Tiling& tiling, const Views& views, const Scratch& scratch)
      : tiling_(tiling),
        views_(views),
        tiles_(tiling.tiles),
        kernels_(tiling.job.kernels),
        scratch_(scratch) {
    const Index terms_in_block = tiling.ic_block * tiles_.terms_per_channel();
    rows_ = select_terms<Line>(tiles_, {},
                               tiles_.list_terms(tiling.input, tiling.reduction.inputs.largest()),
                               terms_in_block, tiling.term_stride);
    for (Index block = 0; block < tiling.term_stride / kernels_.lanes; ++block) {
      columns_.push_back({block * tiling.output.tile.channel_stride, block * kernels_.lanes});
    }
  }

  bool add(Index box, const WeightShare& share, Start start) override {
    const Place place = tiles_.place(share.groups, box);
    squares_.update(tiles_, place, tiling_.input, tiling_.output);
    tiles_.expand_input(views_.input, place, share.inputs, scratch_[kStaging], tiling_.input,
                        scratch_[kInputPoints]);
    bool finite = true;
    for_each_block(share.outputs, tiling_.oc_block, [&](Range outputs) {
      expand_output(place, outputs, share);
      const Index blocks = ceil_div(outputs.size, tiling_.job.blocking().channel_unit());
      Prefetch* prefetch = prefetch_next(box, share, outputs);
      for (Index group = 0; group < share.groups.size;
           group += tiling_.job.blocking().group_unit()) {
        for_each_block({0, share.inputs.size}, tiling_.ic_block, [&](Range inputs) {
          multiply(group, inputs, blocks, prefetch);
          const Tile sums =
              share.weights.from(group, outputs.begin - share.outputs.begin, {inputs.begin});
          finite &= contract(sums, inputs.size, blocks, start);
        });
      }
    });
    return finite;
  }

 private:
  // Queues what the next slice of outputs stages.
  Prefetch* prefetch_next(Index box, const WeightShare& share, Range outputs) {
    const bool last = outputs.end() == share.outputs.end();
    const Place next =
        tiles_.place(share.groups, std::min(box + (last ? 1 : 0), tiles_.boxes() - 1));
    const Range next_outputs = next_block(outputs, tiling_.oc_block, share.outputs, share.outputs);
    prefetch_.clear();
    if (last) tiles_.prefetch_input(views_.input, next, share.inputs, prefetch_);
    prefetch_.add(views_.output, tiles_.output_region(next, next_outputs));
    return prefetch_.spread_over(tiles_.vector_fmas(next, share.inputs.size, outputs));
  }

  void expand_output(const Place& place, Range outputs, const WeightShare& share) const {
    const Index side = tiles_.shape().side;
    const Tile tile = tiles_.output_tile(place, outputs.size, scratch_[kStaging]);
    load_tile(kernels_, views_.output, tiles_.output_region(place, outputs), tile);
    if (share.bias.data) {
      add_to_bias(kernels_, tile, scaled(place.box.size, {1, 1, side, side}), place.groups.size,
                  outputs.size, share.bias.from(0, outputs.begin - share.outputs.begin));
    }
    tiles_.for_each_output_row(place, outputs.size, tile, tiling_.output, scratch_[kOutputPoints],
                               [&](const Transform& row, Index /*group*/) {
                                 kernels_.output_transforms[side].expand(row);
                               });
  }

  void multiply(Index group, Range inputs, Index blocks, Prefetch* prefetch) const {
    const Address input = scratch_[kInputPoints] + tiling_.input.tile.offset(group, 0);
    const Address output = scratch_[kOutputPoints] + tiling_.output.tile.offset(group, 0);
    Product product{.columns = columns_.data(),
                    .column_count = blocks,
                    .a_has_lanes = tiling_.job.blocking().across_groups,
                    .prefetch = prefetch};
    for (Index point = 0; point < kPoints; ++point) {
      const Terms<Line>& rows = rows_[kind_of(point)];
      const std::vector<Step>& steps = squares_.of(point).needed;
      const Index spare = tiles_.terms_per_channel() - rows.needed_by_channel;
      product.a = (input + point * tiling_.input.point_stride).data;
      product.b = (output + point * tiling_.output.point_stride).data;
      product.c = (scratch_[kWeightPoints] + point * tiling_.weight_point_stride).data;
      product.rows = rows.needed.data() + inputs.begin * rows.needed_by_channel;
      product.row_count = inputs.size * rows.needed_by_channel;
      product.steps = steps.data();
      product.step_count = std::ssize(steps);
      kernels_.multiply(product);
      zero_rows(kernels_, product, rows.spare.data() + inputs.begin * spare, inputs.size * spare);
    }
  }

  bool contract(const Tile& sums, Index channels, Index blocks, Start start) const {
    const SquareShape& shape = tiles_.shape();
    const Coordinates& stride = sums.layout.stride;
    const Index terms = tiles_.terms_per_channel();
    bool finite = true;
    for (Index term = 0; term < terms; ++term) {
      const Index part = term % shape.part_count();
      const Coordinates corner{0, term / shape.part_count(), part / shape.parts[1],
                               part % shape.parts[1]};
      // The blocks of a slice are the items, so that the points are read in order.
      finite &= kernels_.weight_transforms[shape.taps].contract(
          {.items = blocks,
           .blocks = channels,
           .squares = {(sums.data + dot(corner, stride)).data, sums.layout.channel_stride,
                       stride[0]},
           .row_stride = stride[2] * shape.parts[0],
           .column_stride = stride[kWidth] * shape.parts[1],
           .points = {(scratch_[kWeightPoints] + term * tiling_.term_stride).data, kernels_.lanes,
                      terms * tiling_.term_stride},
           .point_stride = tiling_.weight_point_stride,
           .start = start});
    }
    return finite;
  }

  const Tiling& tiling_;
  const Views& views_;
  const WinogradTiles& tiles_;
  const Kernels& kernels_;
  const Scratch& scratch_;
  PrefetchQueue prefetch_;
  std::array<Terms<Line>, kPointKinds> rows_;
  std::vector<Line> columns_;
  SquareLists<Step> squares_;
};

class WinogradReduce final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override { return sums_.describe(tiling_.tiles.describe()); }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override {
    const Views views = job_.views(operands);
    return sums_.run(views.weights, views.bias, team, [&](const Scratch& scratch) {
      return std::make_unique<Reducer>(tiling_, views, scratch);
    });
  }

 private:
  const Tiling tiling_ = fitted_tiling<Tiling>(job_, most_squares(job_));
  const OrderedSums sums_{job_, tiling_.reduction};
};

}  // namespace

const Implementation kWinogradReduce = {estimate_winograd, make_driver<WinogradReduce>};

}  // namespace tileconv::cpu
