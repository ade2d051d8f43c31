// The three passes with vectors along the strips of the weights: see unfolding.h. One task owns
// each sum, and takes its terms in the order of the strips, the output channels or the boxes.
#include <algorithm>
#include <string>
#include <vector>

#include "cpu/direct/direct.h"
#include "cpu/direct/unfolding.h"
#include "cpu/driver/tasks.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/prefetch.h"

namespace tileconv::cpu {
namespace {

constexpr Index kTileBytes = 384 << 10;  // The rows of a box, in both tiles.
constexpr Index kMostOutputs = 1024;     // In a tile of y.
constexpr Index kStagedWeightBytes = 1 << 20;
constexpr Index kOcBlock = 24;  // Whole register tiles on every instruction set.
// A weight gradient is one chunk, whose rounding error must stay small.
constexpr Index kMostPositions = 4096;
constexpr Index kPositionsOfShare = 16, kLeastSharedVectors = 4;

constexpr Rate kDotFma{"dot_fma", 1.15};
constexpr Rate kStripFma{"strip_fma", 1.05};
constexpr Rate kStream{"stream", 4};  // For each vector of weights.
constexpr Rate kSumOfLanes{"sum_of_lanes", 14};
constexpr Rate kUnfoldedElement{"unfolded_element", 5};
constexpr Rate kUnfoldingSetUp{"unfolding_set_up", 400};

enum Buffer : std::uint8_t { kRows, kOutputs, kWeights, kBias };

// Whether each position of x lies in just one window, so that an input gradient can store its rows.
bool windows_tile(const Axis& axis) {
  return axis.pad == 0 && axis.input == axis.output * axis.kernel &&
         (axis.kernel == 1 || axis.dilation == 1) &&
         (axis.output == 1 || axis.stride == axis.kernel);
}

// Few rows of weights at a time stream best, but many positions have many sums to reload.
Index steps_of_input_gradient(const Job& job) {
  return kOcBlock * std::clamp<Index>(volume(job.correlation.input.size) / 16, 1, 6);
}

Split split_outputs(const Job& job, const Unfolding& unfolding) {
  const Index staged = kStagedWeightBytes / (unfolding.pitch() * job.element_bytes());
  return {job.problem.out_channels, kOcBlock,
          job.pass == Pass::weight_gradient ? std::min(kMostOutputs, staged) : kMostOutputs};
}

class Unfolded final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override {
    return {.tiles = grid_.describe() + " positions, unfolded to " +
                     std::to_string(unfolding_.longest()) + " weights",
            .tasks = cut_for(wanted_tasks(job_.cycles)).tasks.count(),
            .thread_bytes = scratch_bytes(thread_sizes(), job_.kernels.dtype)};
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override;

 private:
  class Worker;
  struct Cuts {
    Unfolding unfolding;
    Tasks tasks;  // Their sheets are strips.
  };

  // A task has all of what the pass sums over: the strips, the output channels or the boxes.
  Cuts cut_for(Index threads) const {
    Cuts cuts{
        unfolding_,
        {job_.pass == Pass::weight_gradient ? Grid() : grid_, Split(job_.problem.groups, 1, 1),
         job_.pass == Pass::input_gradient ? Split() : outputs_}};
    if (job_.pass != Pass::forward) {
      cuts.unfolding.share_out(threads, cuts.tasks.count());
      cuts.tasks.sheets = cuts.unfolding.strips();
    }
    cuts.tasks = cuts.tasks.shared_out(threads);
    return cuts;
  }

  BufferSizes thread_sizes() const {
    const Index positions = volume(grid_.largest());
    const Index staged =
        job_.pass == Pass::weight_gradient ? outputs_.largest() : steps_of_input_gradient(job_);
    return {positions * unfolding_.pitch(), positions * output_pitch_,
            job_.pass == Pass::forward ? 0 : staged * unfolding_.pitch(), output_pitch_};
  }

  const Unfolding unfolding_{job_};
  const Split outputs_ = split_outputs(job_, unfolding_);
  const Index output_pitch_ = staggered(outputs_.largest(), job_.kernels.dtype);
  const Grid grid_{{.extents = y_layout(job_.problem).size,
                    .staged = [](const Coordinates& box) { return box; },
                    .own_cost = real((unfolding_.pitch() + output_pitch_) * job_.element_bytes()),
                    .budget = kTileBytes,
                    .least_cell = job_.kernels.tile_rows}};
};

class Unfolded::Worker {
 public:
  Worker(const Unfolded& plan, const Cuts& cuts, const Operands& operands)
      : plan_(plan), cuts_(cuts), read_(operands.read), written_(operands.written) {}

  void run(Index number) {
    const Task task = cuts_.tasks[number];
    const Box strip = unfolding_.strip(task.sheet);
    group_ = task.groups.begin;
    if (job_.pass == Pass::forward) return forward(task.outputs, task.box);
    if (job_.pass == Pass::input_gradient) return input_gradient(strip, task.box);
    weight_gradient(task.outputs, strip, task.sheet == 0 && written_.bias != nullptr);
  }

 private:
  void forward(Range outputs, const Box& box) {
    const Index positions = volume(box.size);
    if (read_.bias != nullptr) {
      load_outputs(bias_like(y_, read_.bias), outputs, box);
    } else {
      zero_elements(scratch_[kOutputs], positions * plan_.output_pitch_);
    }
    for (Index number = 0; number < unfolding_.strips(); ++number) {
      const Box strip = unfolding_.strip(number);
      const Box following = unfolding_.strip((number + 1) % unfolding_.strips());
      unfolding_.copy(Direction::load, x_, group_, strip, box, scratch_[kRows]);
      for_each_block(outputs, kOcBlock, [&](Range block) {
        const Range next = next_block(block, kOcBlock, outputs, outputs);
        kernels_.dot_products[static_cast<int>(problem_.dtype)](
            {.weights = weights_at(block.begin, strip).data,
             .weight_rows = block.size,
             .weight_stride = w_.channel_stride,
             .inputs = scratch_[kRows].data,
             .input_rows = positions,
             .input_stride = unfolding_.pitch(),
             .length = volume(strip.size),
             .sums = (scratch_[kOutputs] + (block.begin - outputs.begin)).data,
             .sum_stride = plan_.output_pitch_,
             .prefetch = prefetch(next, next.begin > block.begin ? strip : following, positions)});
      });
    }
    store_tile(kernels_, y_, box_region({group_, 1}, outputs, box), output_tile(box));
  }

  void input_gradient(const Box& strip, const Box& box) {
    const Index positions = volume(box.size);
    const Index oc_block = steps_of_input_gradient(job_);
    const bool in_place = lies_in_vectors(strip);
    if (read_.bias != nullptr) {
      unfolding_.copy(Direction::load, bias_like(x_, read_.bias), group_, strip, box,
                      scratch_[kRows]);
    }
    if (!in_place) zero_elements(scratch_[kWeights], oc_block * unfolding_.pitch());
    list(rows_, positions, {plan_.output_pitch_, unfolding_.pitch()});
    list(steps_, oc_block, {1, in_place ? w_.channel_stride : unfolding_.pitch()});
    const Range all{0, problem_.out_channels};
    for (Index piece = 0; piece < plan_.outputs_.pieces(); ++piece) {
      const Range outputs = plan_.outputs_[piece];
      load_outputs(y_, outputs, box);
      for_each_block(outputs, oc_block, [&](Range block) {
        if (!in_place) copy_weights(Direction::load, block, strip);
        multiply(
            {.a = (scratch_[kOutputs] + (block.begin - outputs.begin)).data,
             .b = (in_place ? weights_at(block.begin, strip) : scratch_[kWeights]).data,
             .c = scratch_[kRows].data,
             .row_count = positions,
             .step_count = block.size,
             .start = block.begin == 0 && read_.bias == nullptr ? Start::zero : Start::previous,
             .prefetch = prefetch(next_block(block, oc_block, all, {}), strip, positions)},
            strip);
      });
    }
    unfolding_.copy(Direction::store, x_, group_, strip, box, scratch_[kRows]);
  }

  void weight_gradient(Range outputs, const Box& strip, bool sums_bias) {
    const bool in_place = lies_in_vectors(strip);
    const Address sums = in_place ? weights_at(outputs.begin, strip) : scratch_[kWeights];
    const Index sum_stride = in_place ? w_.channel_stride : unfolding_.pitch();
    list(rows_, kOcBlock, {1, sum_stride});
    zero_elements(scratch_[kBias], plan_.output_pitch_);
    for (Index number = 0; number < plan_.grid_.count(); ++number) {
      const Box box = plan_.grid_[number];
      const Index positions = volume(box.size);
      if (!in_place) zero_elements(scratch_[kRows], positions * unfolding_.pitch());
      unfolding_.copy(Direction::load, x_, group_, strip, box, scratch_[kRows]);
      load_outputs(y_, outputs, box);
      if (sums_bias) {
        kernels_.add_rows(scratch_[kOutputs].data, positions, plan_.output_pitch_,
                          scratch_[kBias].data, ceil_div(outputs.size, kernels_.lanes));
      }
      list(steps_, positions, {plan_.output_pitch_, unfolding_.pitch()});
      for_each_block(outputs, kOcBlock, [&](Range block) {
        multiply({.a = (scratch_[kOutputs] + (block.begin - outputs.begin)).data,
                  .b = scratch_[kRows].data,
                  .c = (sums + (block.begin - outputs.begin) * sum_stride).data,
                  .row_count = block.size,
                  .step_count = positions,
                  .start = number == 0 ? Start::zero : Start::previous,
                  .prefetch = prefetch(next_block(block, kOcBlock, outputs, {}), strip, positions)},
                 strip);
      });
    }
    if (!in_place) copy_weights(Direction::store, outputs, strip);
    if (!sums_bias) return;
    store_tile(kernels_, {job_.correlation.bias, written_.bias}, box_region({group_, 1}, outputs),
               {output_tile({}).layout, scratch_[kBias]});
  }

  template <class Pair>
  static void list(std::vector<Pair>& offsets, Index count, Step stride) {
    offsets.resize(count);
    for (Index i = 0; i < count; ++i) offsets[i] = {i * stride.a, i * stride.b};
  }

  // Its columns are the vectors of the strip.
  void multiply(Product product, const Box& strip) {
    product.column_count = ceil_div(volume(strip.size), kernels_.lanes);
    if (std::ssize(columns_) < product.column_count) {
      list(columns_, product.column_count, {kernels_.lanes, kernels_.lanes});
    }
    product.rows = rows_.data();
    product.columns = columns_.data();
    product.steps = steps_.data();
    kernels_.multiply(product);
  }

  // A bias, as a tensor that has it at every position.
  View bias_like(const View& tensor, const void* bias) const {
    View view{job_.correlation.bias, bias};
    view.size = tensor.size;
    return view;
  }

  // All channels of a position are one block.
  Tile output_tile(const Box& box) const {
    return {{{.width = plan_.output_pitch_}, 1, 1, box.size, kernels_.dtype}, scratch_[kOutputs]};
  }
  void load_outputs(const View& view, Range outputs, const Box& box) const {
    load_tile(kernels_, view, box_region({group_, 1}, outputs, box), output_tile(box));
  }

  // Otherwise a product takes the weights through a buffer.
  bool lies_in_vectors(const Box& strip) const {
    const bool whole = job_.has_compute_type() && volume(strip.size) % kernels_.lanes == 0;
    note(whole ? "strips in place" : "strips staged");
    return whole;
  }
  Address weights_at(Index output, const Box& strip) const {
    return w_.data + group_ * w_.group_stride + output * w_.channel_stride +
           dot(strip.origin, w_.stride);
  }
  void copy_weights(Direction direction, Range outputs, const Box& strip) const {
    TransferAxes axes;
    axes.fill({1, 0, 0});
    axes[0] = {outputs.size, w_.channel_stride, unfolding_.pitch()};
    axes[1] = {volume(strip.size), 1, 1};
    strided_copy(kernels_, direction, weights_at(outputs.begin, strip), scratch_[kWeights], axes);
  }

  Prefetch* prefetch(Range outputs, const Box& strip, Index positions) {
    prefetch_.clear();
    // One register tile reads a few long runs at an even pace, which the hardware follows best.
    if (job_.pass == Pass::forward && positions <= kernels_.tile_columns) return nullptr;
    prefetch_.add(w_, box_region({group_, 1}, outputs, strip));
    return prefetch_.spread_over(positions * outputs.size * volume(strip.size) / kernels_.lanes);
  }

  const Unfolded& plan_;
  const Cuts& cuts_;
  const Tensors<const void*> read_;
  const Tensors<void*> written_;
  const Job& job_ = plan_.job_;
  const Problem& problem_ = job_.problem;
  const Kernels& kernels_ = job_.kernels;
  const Unfolding& unfolding_ = cuts_.unfolding;
  const View x_{x_layout(problem_, problem_.x),
                job_.pass == Pass::input_gradient ? written_.x : read_.x};
  const View w_{weight_layout(problem_, problem_.w),
                job_.pass == Pass::weight_gradient ? written_.w : read_.w};
  const View y_{y_layout(problem_), job_.pass == Pass::forward ? written_.y : read_.y};
  const Scratch scratch_{Scratch::Kind::thread, plan_.thread_sizes(), kernels_.dtype};
  Index group_ = 0;
  PrefetchQueue prefetch_;
  std::vector<Line> rows_, columns_;
  std::vector<Step> steps_;
};

bool Unfolded::run(const Operands& operands, Address /*packed*/, Team team) const {
  const Cuts cuts = cut_for(team.working);
  run_tasks<Worker>(cuts.tasks.count(), team, *this, cuts, operands);
  return true;
}

std::optional<Estimate> estimate_unfolded(const Job& job) {
  const Problem& p = job.problem;
  const TensorLayout y = y_layout(p);
  if (job.correlation.weights.elements() == 0 || volume(y.size) == 0 ||
      volume(y.size) > kMostPositions ||
      (job.pass == Pass::input_gradient && !std::ranges::all_of(p.axes, windows_tile))) {
    return std::nullopt;
  }
  const Unfolding unfolding(job);
  const Index lanes = job.kernels.lanes;
  const Index run = unfolding.contiguous_run();
  const double positions = real(volume(y.size));
  const double outputs = real(p.out_channels);
  const double vectors = real(ceil_div(unfolding.longest(), lanes));
  const double pieces = real(split_outputs(job, unfolding).pieces());
  const Cost unfold_row =
      real(unfolding.longest()) * (4 * run > lanes
                                       ? real(ceil_div(run, lanes)) / real(run) * 2 * kCopy
                                       : Cost(kUnfoldedElement)) +
      (unfolding.meets_padding() ? 1 / real(p.batch) : 1 / positions) * kUnfoldingSetUp;
  Cost each_strip = outputs * vectors * kStream +
                    (job.pass == Pass::input_gradient ? 1 : pieces) * positions * unfold_row;
  if (job.pass == Pass::forward) {
    const double rows = real(round_up(p.out_channels, job.kernels.tile_rows));
    each_strip = each_strip + positions * (rows * vectors * kDotFma + outputs * kSumOfLanes);
  } else {
    const double sums = job.pass == Pass::input_gradient
                            ? positions * outputs / real(steps_of_input_gradient(job))
                            : outputs;
    each_strip = each_strip +
                 positions * outputs * vectors * fma_slowdown(job, outputs, vectors) * kStripFma +
                 sums * vectors * kFinish + positions / real(p.groups) * move_blocks(job, y, 1);
  }
  // A weight gradient has no chunks, so with few weights it would leave threads idle.
  const Index shares = p.groups * unfolding.strips() * ceil_div(p.out_channels, kOcBlock) *
                       ceil_div(unfolding.longest(), kLeastSharedVectors * lanes);
  if (job.pass == Pass::weight_gradient && shares * kPositionsOfShare < volume(y.size))
    return std::nullopt;
  return Estimate{real(p.groups * unfolding.strips()) * (each_strip + kUnfoldingSetUp)};
}

}  // namespace

const Implementation kUnfolded = {estimate_unfolded, make_driver<Unfolded>};

}  // namespace tileconv::cpu
