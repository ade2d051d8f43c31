// Both gradients of a depthwise layer in one sweep. Such a layer waits for memory, and this reads
// the output's gradient once instead of twice.
//
// The input gradient stages the output's gradient with its halo. The weight gradient can use the
// same tile, if it sums over the positions of the input instead of the output's. At the border, it
// then multiplies inputs by zeros that no window holds, so a result that isn't finite is refused.
#include <algorithm>
#include <vector>

#include "cpu/direct/direct.h"
#include "cpu/direct/tiles.h"
#include "cpu/driver/ordered_sums.h"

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

struct Tiling {
  const Job& job;
  const Reduction shares{.taps = job.problem.extents(&Axis::kernel),
                         .groups = groups_together(job),
                         .outputs = Split(1, 1),
                         .inputs = Split(1, 1)};
  const Index groups = shares.groups.largest();
  const DirectTiles tiles{job, {groups, 1, 1}, wanted_chunks(job, shares)};
  const TileLayout input = tiles.output_layout(1);
  const TileLayout weights{job.blocking(), groups, 1, job.correlation.weights.size,
                           job.kernels.dtype};

  Reduction reduction() const {
    Reduction whole = shares;
    whole.boxes = tiles.grid().count();
    whole.buffers = {tiles.input().elements, input.elements, weights.elements};
    return whole;
  }
};

class Reducer final : public BoxReducer {
 public:
  // `views` are the input gradient's, and `x` is the layer's input.
  Reducer(const Tiling& tiling, const Views& views, const View& x, const Scratch& scratch)
      : tiling_(tiling), views_(views), x_(x), scratch_(scratch) {
    for (const Step& tap : taps_) tap_rows_.push_back({tap.a, tap.b});
  }

  bool add(Index box_index, const WeightShare& share, Start start) override {
    const Box box = tiles_.grid()[box_index];
    const Range groups = share.groups;
    const Region region = box_region(groups, {0, 1}, box);
    const Tile weights{tiling_.weights, scratch_[kWeights]};
    if (start == Start::zero) {
      load_tile(kernels_, views_.weights, weight_region(views_.weights, groups, {0, 1}, {0, 1}),
                weights);
    }
    const Tile upstream =
        tiles_.stage_input(views_.input, groups, {0, 1}, box, scratch_[kUpstream]);
    const auto in_place = [&](const View& view) {
      return Tile{TileLayout(tiling_.job.blocking(), view), view.data}.from(groups.begin, 0,
                                                                            box.origin);
    };
    // A block of the input's tile is free for its gradient, once the weights have had it.
    const Tile staged{tiling_.input, scratch_[kInput]};
    const Tile input = input_in_place_ ? in_place(x_) : staged;
    const Tile result = result_in_place_ ? in_place(views_.output) : staged;
    if (!input_in_place_) load_tile(kernels_, x_, region, input);
    if (box.size != listed_size_) {
      tiles_.list(box.size, input.layout.stride, position_steps_);
      tiles_.list(box.size, result.layout.stride, position_rows_);
      listed_size_ = box.size;
    }

    const Line only_column{0, 0};
    Product product{.columns = &only_column,
                    .column_count = 1,
                    .a_has_lanes = true,
                    .prefetch = prefetch_next(box_index, groups, region)};
    const Index tap_run = tiles_.has_sliding_window() ? correlation_.axes[2].taps : 1;
    const Index position_run = tiles_.has_sliding_window() ? box.size[kWidth] : 1;
    bool finite = true;
    for (Index group = 0; group < groups.size; group += kernels_.lanes) {
      const Address sums = share.weights.at(group, 0);
      product.a = upstream.at(group, 0).data;
      product.row_run = tap_run;
      product.step_run = position_run;
      multiply(product, input.at(group, 0), sums, tap_rows_, position_steps_, start);
      std::swap(product.row_run, product.step_run);
      multiply(product, weights.at(group, 0), result.at(group, 0), position_rows_, taps_,
               Start::zero);
      finite &= kernels_.all_finite(sums.data, std::ssize(taps_));
    }
    if (share.bias.data) {
      const Tile covered{upstream.layout, upstream.data + taps_[covering_tap(correlation_)].a};
      add_to_bias(kernels_, covered, box.size, groups.size, 1, share.bias);
    }
    if (!result_in_place_) store_tile(kernels_, views_.output, region, result);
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

  Prefetch* prefetch_next(Index box_index, Range groups, const Region& region) {
    const Box next = tiles_.grid()[std::min(box_index + 1, tiles_.grid().count() - 1)];
    prefetch_.clear();
    prefetch_.add(views_.output, region);
    tiles_.prefetch_input(views_.input, groups, {0, 1}, next, prefetch_);
    prefetch_.add(x_, box_region(groups, {0, 1}, next));
    return prefetch_.spread_over(2 * std::ssize(position_rows_) * std::ssize(taps_) *
                                 ceil_div(groups.size, kernels_.lanes));
  }

  const Tiling& tiling_;
  const Views& views_;
  const View& x_;
  const Scratch& scratch_;
  const DirectTiles& tiles_ = tiling_.tiles;
  const Correlation& correlation_ = tiling_.job.correlation;
  const Kernels& kernels_ = tiling_.job.kernels;
  const bool input_in_place_ = tiles_.usable_in_place(x_);
  const bool result_in_place_ = tiles_.usable_in_place(views_.output);
  // Each gradient's rows are the other's steps.
  const std::vector<Step> taps_ =
      tiles_.halo().tap_offsets(correlation_, {}, tiles_.input(), tiling_.weights);
  std::vector<Line> tap_rows_, position_rows_;
  std::vector<Step> position_steps_;
  Coordinates listed_size_{};
  PrefetchQueue prefetch_;
};

// It takes unit strides, and an output that one tap covers and that is not much smaller than the
// input.
bool can_sweep(const Problem& problem) {
  const auto suits = [](const Axis& axis) {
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

std::optional<Estimate> estimate(const Job& job) {
  if (!can_sweep(job.problem)) return std::nullopt;
  const TensorLayout& x = job.correlation.output;
  Estimate both = *estimate_direct(job);
  both.cost =
      both.cost + direct_products(job, true) + real(volume(x.size)) * move_blocks(job, x, 1);
  return both;
}

class DepthwiseSweep final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override {
    return sums_.describe(tiling_.tiles.grid().describe() + " positions");
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override {
    const Problem& problem = job_.problem;
    const Views views = job_.views(operands);
    const View x(job_.correlation.output, operands.read.x);
    return sums_.run({weight_layout(problem, problem.w_gradient), operands.written.w},
                     {bias_layout(problem, 1), operands.written.bias}, team,
                     [&](const Scratch& scratch) {
                       return std::make_unique<Reducer>(tiling_, views, x, scratch);
                     });
  }

 private:
  const Tiling tiling_{job_};
  const OrderedSums sums_{job_, tiling_.reduction()};
};

}  // namespace

const Implementation kDepthwiseSweep = {estimate, make_driver<DepthwiseSweep>};

}  // namespace tileconv::cpu
