// Pointwise layers whose weights outgrow L2, such as the linear layers of a transformer. Packing
// all of those first would send them through memory twice more. So a task stages a block of its
// input, and packs one narrow panel of weights after another into L1, just before its product.
//
// The order of each sum depends on the input channels alone.
#include <algorithm>
#include <string>
#include <vector>

#include "cpu/direct/direct.h"
#include "cpu/tile/prefetch.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

constexpr Index kLeastWeights = 768 << 10;
constexpr Index kMostInputs = 256;        // Of an ic_block.
constexpr Index kBlockBytes = 200 << 10;  // Of the staged input, which stays in L2.
constexpr Index kMostStagedOutputs = 1024;
// The next block of the input is requested during the products of this many last outputs.
constexpr Index kOutputsOfPrefetch = 256;

constexpr Rate kPanelFma{"panel_fma", 0.92};
constexpr Rate kPackPanel{"pack_panel", 7};  // For each vector.

enum Buffer : std::uint8_t { kInput, kPanel, kOutput };

Split split_positions(const Job& job) {
  return {job.correlation.output.size[kWidth], job.kernels.tile_rows,
          kBlockBytes / (kMostInputs * job.element_bytes())};
}

class WidePointwise final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override {
    const Cuts cuts = shared_out(wanted_tasks(job_.cycles));
    return {.tiles = std::to_string(whole_.positions.largest()) + " positions, " +
                     std::to_string(inputs_.largest()) + " channels in, panels of " +
                     std::to_string(panel_width_) + " out",
            .tasks = cuts.positions.pieces() * cuts.outputs.pieces(),
            .thread_bytes = scratch_bytes(thread_sizes(), job_.kernels.dtype)};
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override {
    const Views views = job_.views(operands);
    const Cuts cuts = shared_out(team.working);
    run_tasks<Worker>(cuts.positions.pieces() * cuts.outputs.pieces(), team, *this, cuts, views);
    return true;
  }

 private:
  class Worker;
  struct Cuts {
    Split positions, outputs;
  };

  Cuts shared_out(Index threads) const {
    Cuts cuts = whole_;
    share_out_product(threads, cuts.positions, 1, cuts.outputs,
                      [](const Split& cut) { return std::pair(cut.pieces(), cut.largest()); });
    return cuts;
  }

  BufferSizes thread_sizes() const {
    const Index positions = whole_.positions.largest();
    return {positions * input_stride_, (inputs_.largest() + 1) * panel_width_,
            output_in_place_ ? 0 : positions * staged_output_stride_};
  }

  const TensorLayout& output_ = job_.correlation.output;
  const Index panel_width_ = job_.kernels.tile_columns * job_.kernels.lanes;
  const bool output_in_place_ =
      job_.has_compute_type() && output_.channels % job_.kernels.lanes == 0;
  const Split inputs_{job_.correlation.input.channels, job_.kernels.lanes, kMostInputs};
  const Cuts whole_{split_positions(job_),
                    output_in_place_ ? Split(output_.channels, panel_width_)
                                     : Split(output_.channels, panel_width_, kMostStagedOutputs)};
  // The bias is one more step of the first product: a row of weights, whose inputs are all one.
  const Index input_stride_ = staggered(inputs_.largest() + 1, job_.kernels.dtype);
  const Index staged_output_stride_ = staggered(whole_.outputs.largest(), job_.kernels.dtype);
};

class WidePointwise::Worker {
 public:
  Worker(const WidePointwise& plan, const Cuts& cuts, const Views& views)
      : plan_(plan), cuts_(cuts), views_(views) {
    zero_elements(scratch_[kPanel], plan.thread_sizes()[kPanel]);  // For the spare lanes.
    const Index output_stride =
        plan.output_in_place_ ? views.output.stride[kWidth] : plan.staged_output_stride_;
    for (Index row = 0; row < cuts.positions.largest(); ++row) {
      rows_.push_back({row * plan.input_stride_, row * output_stride});
    }
  }

  void run(Index task) {
    outputs_ = cuts_.outputs[take_digit(task, cuts_.outputs.pieces())];
    positions_ = cuts_.positions[task];
    const View& output = views_.output;
    const Address result =
        output.data + (positions_.begin * output.stride[kWidth] + outputs_.begin);
    const Address sums = plan_.output_in_place_ ? result : scratch_[kOutput];
    const Split& blocks = plan_.inputs_;
    for (Index block = 0; block < blocks.pieces(); ++block) {
      const Range inputs = blocks[block];
      const Range next_inputs = block + 1 < blocks.pieces() ? blocks[block + 1] : Range{};
      stage_input(inputs);
      for_each_block(outputs_, plan_.panel_width_, [&](Range panel) {
        pack_panel(inputs, panel);
        const StepRun steps{0, 0, inputs.size + (adds_bias(inputs) ? 1 : 0)};
        kernels_.multiply_panels({.a = scratch_[kInput].data,
                                  .b = scratch_[kPanel].data,
                                  .c = (sums + (panel.begin - outputs_.begin)).data,
                                  .rows = rows_.data(),
                                  .row_count = positions_.size,
                                  .columns = ceil_div(panel.size, kernels_.lanes),
                                  .runs = &steps,
                                  .run_count = 1,
                                  .b_step = plan_.panel_width_,
                                  .start = block == 0 ? Start::zero : Start::previous,
                                  .next_b = scratch_[kPanel].data,
                                  .prefetch = prefetch_next(inputs, next_inputs, panel)});
      });
    }
    if (plan_.output_in_place_) return;
    copy(Direction::store, result, sums,
         {positions_.size, output.stride[kWidth], plan_.staged_output_stride_},
         {outputs_.size, 1, 1});
  }

 private:
  bool adds_bias(Range inputs) const { return inputs.begin == 0 && views_.bias.data; }

  void copy(Direction direction, Address tensor, Address tile, TransferAxis rows,
            TransferAxis columns) const {
    TransferAxes axes;
    axes.fill({1, 0, 0});
    axes[0] = rows;
    axes[1] = columns;
    strided_copy(kernels_, direction, tensor, tile, axes);
  }

  void stage_input(Range inputs) const {
    static constexpr float kFloatOne = 1;
    static constexpr double kDoubleOne = 1;
    const Index stride = views_.input.stride[kWidth];
    copy(Direction::load, views_.input.data + (positions_.begin * stride + inputs.begin),
         scratch_[kInput], {positions_.size, stride, plan_.input_stride_}, {inputs.size, 1, 1});
    if (!adds_bias(inputs)) return;
    const Address one = kernels_.dtype == DType::float64 ? Address(&kDoubleOne, DType::float64)
                                                         : Address(&kFloatOne, DType::float32);
    copy(Direction::load, one, scratch_[kInput] + inputs.size,
         {positions_.size, 0, plan_.input_stride_}, {1, 0, 0});
  }

  void pack_panel(Range inputs, Range panel) const {
    const View& weights = views_.weights;
    copy(Direction::load,
         weights.data + (inputs.begin * weights.stride[0] + panel.begin * weights.channel_stride),
         scratch_[kPanel], {inputs.size, weights.stride[0], plan_.panel_width_},
         {panel.size, weights.channel_stride, 1});
    if (!adds_bias(inputs)) return;
    copy(Direction::load, views_.bias.data + panel.begin,
         scratch_[kPanel] + inputs.size * plan_.panel_width_, {1, 0, 0}, {panel.size, 1, 1});
  }

  // Queues the next panel and, towards the end, a part of the next block of the input.
  Prefetch* prefetch_next(Range inputs, Range next_inputs, Range panel) {
    const Index width = plan_.panel_width_;
    const Index later_panels = ceil_div(outputs_.end() - panel.end(), width);
    prefetch_.clear();
    prefetch_.add(views_.weights, weight_region(views_.weights, {0, 1},
                                                next_block(panel, width, outputs_, outputs_),
                                                later_panels > 0 ? inputs : next_inputs));
    const Index parts = ceil_div(std::min(outputs_.size, kOutputsOfPrefetch), width);
    if (later_panels < parts) {
      const Range part = even_piece(positions_.size, parts, parts - 1 - later_panels);
      const Box box{{0, 0, 0, positions_.begin + part.begin}, {1, 1, 1, part.size}};
      prefetch_.add(views_.input, box_region({0, 1}, next_inputs, box));
    }
    return prefetch_.spread_over(positions_.size * inputs.size * panel.size / kernels_.lanes);
  }

  const WidePointwise& plan_;
  const Cuts& cuts_;
  const Views& views_;
  const Kernels& kernels_ = plan_.job_.kernels;
  const Scratch scratch_{Scratch::Kind::thread, plan_.thread_sizes(), kernels_.dtype};
  std::vector<Line> rows_;
  PrefetchQueue prefetch_;
  Range positions_, outputs_;
};

std::optional<Estimate> estimate(const Job& job) {
  const Correlation& correlation = job.correlation;
  const Index positions = correlation.output.size[kWidth];
  if (!correlation.pointwise() || correlation.planar() || job.problem.groups != 1 ||
      volume(correlation.output.size) != positions ||
      correlation.weights.elements() < kLeastWeights) {
    return std::nullopt;
  }
  const double columns = channel_blocks(job, correlation.output);
  const double slowdown =
      fma_slowdown(job, real(positions), std::min(columns, real(job.kernels.tile_columns)));
  const Cost for_each_vector =
      real(positions) * slowdown * kPanelFma + real(split_positions(job).pieces()) * kPackPanel;
  return Estimate{real(correlation.input.channels) * columns * for_each_vector +
                  direct_staging(job)};
}

}  // namespace

const Implementation kWidePointwise = {estimate, make_driver<WidePointwise>};

}  // namespace tileconv::cpu
