// The weight gradient, box by box. A sweep goes on to the input gradient of the same box, while the
// output's gradient is still in the cache.
#include <algorithm>

#include "cpu/depthwise/depthwise.h"
#include "cpu/depthwise/ribbons.h"
#include "cpu/depthwise/tiles.h"
#include "cpu/driver/fusing_driver.h"
#include "cpu/driver/ordered_sums.h"

namespace tileconv::cpu {
namespace {

// The input's buffer is free for its gradient, once the weights have had it, unless it keeps rows
// for the next box.
enum Buffer : std::uint8_t { kX, kY, kSums, kWeights, kZeros, kUngated };

// Boxes of about this many vectors have sums of their own, since rounding errors grow with the
// length of one.
constexpr Index kVectorsInSum = 1024;

class StencilReduce final : public FusingDriver {
 public:
  using FusingDriver::FusingDriver;

  Plan describe() const override { return sums_.describe(grid_.describe() + " positions"); }
  Fusible fusible() const override {
    return {.prologue = sweeps_ && x_.takes_norm() && x_gradient_.takes_norm(),
            .correction = sweeps_ && job_.corrects && y_.takes_norm()};
  }
  bool run_fused(const Fusion& fusion, const Operands& operands, Address /*packed*/,
                 Team team) const override;

 private:
  class Reducer;

  Reduction reduction() const {
    Reduction whole = shares_;
    whole.boxes = grid_.count();
    whole.buffers = {tiling_.buffer_elements(x_, grid_), tiling_.buffer_elements(y_, grid_),
                     box_sums_.elements + box_bias_.elements, weights_.elements, zeros_.elements};
    if (sweeps_) {
      whole.buffers[kX] = std::max(whole.buffers[kX], tiling_.buffer_elements(x_gradient_, grid_));
    }
    if (fusible().prologue) {
      whole.buffers[kX] = tiling_.normed_elements(x_, grid_);
      whole.buffers[kUngated] = tiling_.normed_elements(x_gradient_, grid_);
    }
    if (fusible().correction) whole.buffers[kY] = tiling_.normed_elements(y_, grid_);
    return whole;
  }

  const Problem& problem_ = job_.problem;
  const Correlation forward_ = forward_correlation(problem_);
  const StencilTiling tiling_{job_};
  const bool sweeps_ = tiling_.sweeps;
  const Footprint &x_ = tiling_.footprints[sweeps_ ? 2 : 0],
                  &y_ = tiling_.footprints[sweeps_ ? 0 : 1];
  const Footprint& x_gradient_ = tiling_.footprints[1];
  const Reduction shares_{.taps = problem_.extents(&Axis::kernel),
                          .groups = tiling_.groups,
                          .outputs = Split(1, 1),
                          .inputs = Split(1, 1)};
  const Grid grid_ = tiling_.choose_grid(wanted_chunks(job_, shares_));
  const Index boxes_in_sum_ = ceil_div(kVectorsInSum, vectors_in(job_, grid_.largest(), 1));
  const TileLayout box_sums_ = tiling_.sums_layout(forward_.weights);
  const TileLayout box_bias_ = tiling_.sums_layout(forward_.bias);
  const TileLayout weights_ = tiling_.weights_layout(job_.correlation.weights);
  const TileLayout zeros_ = tiling_.weights_layout(job_.correlation.bias);
  const OrderedSums sums_{job_, reduction()};
};

class StencilReduce::Reducer final : public BoxReducer {
 public:
  Reducer(const StencilReduce& plan, const Fusion& fusion, const Operands& operands,
          const Scratch& scratch)
      : plan_(plan),
        prologue_(fusion.prologue),
        correction_(fusion.correction),
        operands_(operands),
        scratch_(scratch) {
    for (const Tile& tile : {weights_, zeros_}) zero_elements(tile.data, tile.layout.elements);
  }

  bool add(Index box_index, const WeightShare& share, Start start) override {
    const Portion portion{share.groups, plan_.grid_[box_index]};
    Prefetch* const prefetch = prefetch_next(portion, portion_after(box_index, share));
    const Tile y = correction_ != nullptr ? corrected_.load(*correction_, y_, portion, prefetch)
                                          : plan_.y_.load(y_, portion, scratch_[kY], prefetch);
    const Tile x = prologue_ != nullptr ? activated_.load(*prologue_, x_, portion, prefetch)
                                        : plan_.x_.load(x_, portion, scratch_[kX], prefetch);
    const Index in_sum = (box_index - share.boxes.begin) % plan_.boxes_in_sum_;
    if (in_sum == 0) zero_elements(sums_.data, sum_elements_);
    ribbons_.run(kernels_.stencils->reduce, plan_.forward_, portion.box,
                 {x, sums_, y, bias_, share.groups.size}, {prefetch});
    if (start == Start::zero)
      zero_planes(share.weights, share.groups.size, 1, plan_.problem_.taps());
    const bool ends_sum = in_sum + 1 == plan_.boxes_in_sum_ || box_index + 1 == share.boxes.end();
    if (ends_sum && !add_to_share(share)) return false;
    if (!plan_.sweeps_) return true;

    const View weights(job_.correlation.weights, operands_.read.w);
    if (start == Start::zero && !load_finite_weights(kernels_, weights, share.groups, weights_))
      return false;
    const Footprint& footprint = plan_.x_gradient_;
    const bool gate_streams = prologue_ != nullptr && streams_;
    const Tile result = gate_streams ? footprint.interleaved_tile(portion, scratch_[kUngated])
                                     : footprint.tile(x_gradient_, portion, scratch_[kX]);
    ribbons_.run(kernels_.stencils->correlate, job_.correlation, portion.box,
                 {y, weights_, result, zeros_, share.groups.size},
                 {prefetch, footprint.in_place && streams_ && !gate_streams});
    if (prologue_ != nullptr) {
      const Region region = footprint.region(portion);
      const auto [n, d, h, w] = region.runs;
      const Address first = result.from(0, 0, {n.first, d.first, h.first, w.first}).data;
      prologue_->gate(x_, region, {first, result.layout.stride, x_gradient_.data},
                      share.boxes.begin, {prefetch, streams_});
    }
    footprint.store(x_gradient_, portion, result, prefetch);
    return true;
  }

 private:
  // A term that was left out shows in the bias's sum, if it isn't finite.
  bool add_to_share(const WeightShare& share) const {
    const Index lanes = kernels_.lanes, unit = job_.blocking().group_unit();
    for (Index block = 0; block * unit < share.groups.size; ++block) {
      const auto add = [&](const Tile& sums, const Tile& totals, Index count) {
        const void* from = sums.at(block * lanes, 0).data;
        void* to = totals.at(block * unit, 0).data;
        job_.by_position() ? kernels_.add_lanes(from, to, count)
                           : kernels_.add_rows(from, 1, 0, to, count);
      };
      add(sums_, share.weights, plan_.problem_.taps());
      if (share.bias.data) add(bias_, share.bias, 1);
    }
    return kernels_.all_finite(sums_.data.data, sum_elements_ / lanes);
  }

  // After the last box of a chunk come the next groups, if no other thread takes them.
  Portion portion_after(Index box_index, const WeightShare& share) const {
    const Range all{0, plan_.problem_.groups};
    const bool last = box_index + 1 == share.boxes.end();
    const Range groups =
        last ? next_block(share.groups, share.groups.size, all, all) : share.groups;
    if (last && groups.begin > 0) return {groups, plan_.grid_[share.boxes.begin]};
    return {groups, plan_.grid_[std::min(box_index + 1, plan_.grid_.count() - 1)]};
  }

  Prefetch* prefetch_next(const Portion& portion, const Portion& next) {
    queue_.clear();
    if (plan_.sweeps_ && !streams_)
      plan_.x_gradient_.prefetch_result(x_gradient_, portion, next, queue_);
    plan_.y_.prefetch_input(y_, portion, next, queue_);
    if (correction_ != nullptr) plan_.y_.prefetch_input(correction_->y(y_), portion, next, queue_);
    plan_.x_.prefetch_input(x_, portion, next, queue_);
    return queue_.spread_over(plan_.tiling_.fmas_of(portion, prologue_ != nullptr));
  }

  const StencilReduce& plan_;
  Prologue* const prologue_;
  const Correction* const correction_;
  const Operands& operands_;
  const Scratch& scratch_;
  const Job& job_ = plan_.job_;
  const Kernels& kernels_ = job_.kernels;
  const View x_{plan_.x_.tensor, operands_.read.x}, y_{plan_.y_.tensor, operands_.read.y};
  const View x_gradient_{plan_.x_gradient_.tensor, operands_.written.x};
  const bool streams_ = plan_.sweeps_ && plan_.x_gradient_.streams(x_gradient_);
  const Tile sums_{plan_.box_sums_, scratch_[kSums]};
  const Tile bias_{plan_.box_bias_, sums_.data + sums_.layout.elements};
  const Index sum_elements_ = sums_.layout.elements + bias_.layout.elements;
  const Tile weights_{plan_.weights_, scratch_[kWeights]}, zeros_{plan_.zeros_, scratch_[kZeros]};
  NormedTile activated_{plan_.x_, scratch_[kX]}, corrected_{plan_.y_, scratch_[kY]};
  Ribbons ribbons_{job_};
  PrefetchQueue queue_;
};

bool StencilReduce::run_fused(const Fusion& fusion, const Operands& operands, Address /*packed*/,
                              Team team) const {
  return sums_.run(
      {weight_layout(problem_, sweeps_ ? problem_.w_gradient : problem_.w), operands.written.w},
      {forward_.bias, operands.written.bias}, team, [&](const Scratch& scratch, const Reduction&) {
        return std::make_unique<Reducer>(*this, fusion, operands, scratch);
      });
}

}  // namespace

const Implementation kStencilReduce = {estimate_stencil, make_driver<StencilReduce>};

}  // namespace tileconv::cpu
