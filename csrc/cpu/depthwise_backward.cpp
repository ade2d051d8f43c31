// The input gradient stages the output's gradient with its halo. The weight gradient can use the
// same tile, if it sums over the positions of the input instead of the output's. At the border, it
// then multiplies inputs by zeros that no window holds, so a result that isn't finite is refused.
#include "cpu/depthwise_backward.h"

#include <algorithm>
#include <vector>

#include "cpu/direct_tiles.h"
#include "cpu/reduce.h"

namespace tileconv::cpu {
namespace {

// For each output. A larger input means more terms, and this many cost less than reading it again.
constexpr double kMostSpareTerms = 8;

enum Buffer : std::uint8_t { kUpstream, kInput, kWeights };

// The tap of the input gradient's correlation that reads each of its inputs once.
Index covering_tap(const Correlation& correlation) {
  Index tap = 0;
  for (const PhasedAxis& along : correlation.axes) {
    const Axis& axis = along.phases[0].axis;
    tap = tap * axis.kernel + std::min(axis.pad / axis.dilation, axis.kernel - 1);
  }
  return tap;
}

struct Sweep {
  const Job& job;
  View weights;
  const View& input_gradient;
  DirectTiles tiles;
  TileLayout input, packed_weights;
};

class Reducer final : public BoxReducer {
 public:
  Reducer(const Sweep& sweep, const Scratch& scratch)
      : sweep_(sweep),
        tiles_(sweep.tiles),
        correlation_(sweep.job.correlation),
        kernels_(sweep.job.kernels),
        scratch_(scratch),
        input_in_place_(tiles_.usable_in_place(correlation_.output)),
        result_in_place_(tiles_.usable_in_place(sweep.input_gradient)),
        taps_(tiles_.halo.tap_offsets(correlation_, {}, tiles_.input, sweep.packed_weights)) {
    for (const Step& tap : taps_) tap_rows_.push_back({tap.a, tap.b});
  }

  bool add(Index box_index, const WeightPiece& piece, Start start) override {
    const Box box = tiles_.grid[box_index];
    const Range groups = piece.groups;
    const Region region = box_region(groups, {0, 1}, box);
    const Tile weights{sweep_.packed_weights, scratch_[kWeights]};
    if (start == Start::zero) {
      load_tile(kernels_, sweep_.weights, weight_region(sweep_.weights, groups, {0, 1}, {0, 1}),
                weights);
    }
    const Tile upstream = tiles_.stage_input(groups, {0, 1}, box, scratch_[kUpstream]);
    const auto in_place = [&](const View& view) {
      return Tile{TileLayout(sweep_.job.blocking(), view), view.data}.from(groups.begin, 0,
                                                                           box.origin);
    };
    // A block of the input's tile is free for its gradient, once the weights have had it.
    const Tile staged{sweep_.input, scratch_[kInput]};
    const Tile input = input_in_place_ ? in_place(correlation_.output) : staged;
    const Tile result = result_in_place_ ? in_place(sweep_.input_gradient) : staged;
    if (!input_in_place_) load_tile(kernels_, correlation_.output, region, input);
    if (box.size != listed_size_) {
      tiles_.list(box.size, input.layout.stride, position_steps_);
      tiles_.list(box.size, result.layout.stride, position_rows_);
      listed_size_ = box.size;
    }

    const Line only_column{0, 0};
    Product product{.columns = &only_column,
                    .column_count = 1,
                    .a_has_lanes = true,
                    .prefetch = look_ahead(box_index, groups, region)};
    const Index tap_run = tiles_.slides() ? correlation_.axes[2].taps : 1;
    const Index position_run = tiles_.slides() ? box.size[kWidth] : 1;
    bool finite = true;
    for (Index group = 0; group < groups.size; group += kernels_.lanes) {
      const Address sums = piece.weights.at(group, 0);
      product.a = upstream.at(group, 0).data;
      product.row_run = tap_run;
      product.step_run = position_run;
      multiply(product, input.at(group, 0), sums, tap_rows_, position_steps_, start);
      std::swap(product.row_run, product.step_run);
      multiply(product, weights.at(group, 0), result.at(group, 0), position_rows_, taps_,
               Start::zero);
      finite &= kernels_.all_finite(sums.data, std::ssize(taps_));
    }
    if (piece.bias.data) {
      const Tile covered{upstream.layout, upstream.data + taps_[covering_tap(correlation_)].a};
      add_to_bias(kernels_, covered, box.size, groups.size, 1, piece.bias);
    }
    if (!result_in_place_) store_tile(kernels_, sweep_.input_gradient, region, result);
    return finite;
  }

 private:
  void multiply(Product product, Address b, Address c, const std::vector<Line>& rows,
                const std::vector<Step>& steps, Start start) const {
    product.b = b.data;
    product.c = c.data;
    product.rows = rows.data();
    product.row_count = std::ssize(rows);
    product.steps = steps.data();
    product.step_count = std::ssize(steps);
    product.start = start;
    kernels_.multiply(product);
  }

  Prefetch* look_ahead(Index box_index, Range groups, const Region& region) {
    const Box next = tiles_.grid[std::min(box_index + 1, tiles_.grid.count() - 1)];
    lookahead_.clear();
    lookahead_.add(sweep_.input_gradient, region);
    tiles_.look_ahead_at_input(groups, {0, 1}, next, lookahead_);
    lookahead_.add(correlation_.output, box_region(groups, {0, 1}, next));
    return lookahead_.spread_over(2 * std::ssize(position_rows_) * std::ssize(taps_) *
                                  ceil_div(groups.size, kernels_.lanes));
  }

  const Sweep& sweep_;
  const DirectTiles& tiles_;
  const Correlation& correlation_;
  const Kernels& kernels_;
  const Scratch& scratch_;
  const bool input_in_place_, result_in_place_;
  // Each gradient's rows are the other's steps.
  const std::vector<Step> taps_;
  std::vector<Line> tap_rows_, position_rows_;
  std::vector<Step> position_steps_;
  Coordinates listed_size_{};
  Lookahead lookahead_;
};

}  // namespace

bool sweeps_at_once(const Problem& problem) {
  const auto suits = [](const Axis& axis) {
    // simplified() merges axes without a kernel, and might do so for x but not for its gradient.
    if (axis.kernel == 1 && axis.input > 1) return false;
    // For the bias, one tap must read all of the output's gradient.
    const Index tap = ceil_div(std::max<Index>(0, axis.pad), axis.dilation);
    return axis.stride == 1 && tap < axis.kernel &&
           axis.input + axis.pad - tap * axis.dilation >= axis.output;
  };
  const Index outputs = tileconv::volume(problem.extents(&Axis::output));
  const double spare_terms =
      static_cast<double>(tileconv::volume(problem.extents(&Axis::input)) - outputs) *
      static_cast<double>(problem.taps());
  return problem.in_channels == 1 && problem.out_channels == 1 &&
         spare_terms <= kMostSpareTerms * static_cast<double>(outputs) &&
         std::ranges::all_of(problem.axes, suits);
}

bool run_depthwise_backward(const Job& job, const View& weights, const View& input_gradient,
                            int threads) {
  const Coordinates& size = weights.size;
  Reduction reduction{.taps = {size[1], size[2], size[3]},
                      .groups = groups_together(job),
                      .outputs = Split(1, 1),
                      .inputs = Split(1, 1)};
  const Index groups = reduction.groups.largest();
  Sweep sweep{job, weights, input_gradient,
              DirectTiles(job, {groups, 1, 1}, wanted_chunks(job, reduction))};
  sweep.input = sweep.tiles.output_layout(1);
  sweep.packed_weights = TileLayout(job.blocking(), groups, 1, size, job.kernels.dtype);
  reduction.boxes = sweep.tiles.grid.count();
  reduction.buffers = {sweep.tiles.input.elements, sweep.input.elements,
                       sweep.packed_weights.elements};
  return run_reduction(job, reduction, threads, [&sweep](const Scratch& scratch) {
    return std::make_unique<Reducer>(sweep, scratch);
  });
}

}  // namespace tileconv::cpu
