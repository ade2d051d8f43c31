// Correlates by Winograd's method: transforms the input and the weights, multiplies point by point,
// and transforms back. Whichever of the two is the smaller is transformed first, once, and shared:
//
// - The weights. A task then takes a round of boxes through all three steps.
// - The input, a round at a time. A task then owns some output channels, and transforms their
//   weights just before it needs them.
#include <algorithm>
#include <atomic>

#include "cpu/runtime/trace.h"
#include "cpu/winograd/flat_outputs.h"
#include "cpu/winograd/sizes.h"
#include "cpu/winograd/weights.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

// A task transforms either its input or its weights.
enum Buffer : std::uint8_t {
  kStaging,
  kOutputPoints,
  kBias,
  kInputPoints,
  kWeights = kInputPoints
};

class WinogradCorrelate final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override;
  Index packed_elements() const override {
    return sizes_.shares_input ? weights_.ordered_elements() : weights_.packed_elements();
  }
  void pack(const View& weights, Address packed, Team team) const override {
    sizes_.shares_input ? weights_.order(weights, packed, team)
                        : weights_.pack(weights, packed, team);
  }
  bool run(const Operands& operands, Address packed, Team team) const override {
    return run_with(nullptr, operands, packed, team);
  }
  bool run_before(const Epilogue& epilogue, const Operands& operands, Address packed,
                  Team team) const override {
    return run_with(&epilogue, operands, packed, team);
  }

 private:
  struct Shared;
  class Worker;

  // A task has one piece of each. With a shared input, the rounds are run one after the other.
  struct Tasks {
    Split outputs, groups, rounds;
    Index count() const { return outputs.pieces() * groups.pieces() * rounds.pieces(); }
  };
  Tasks tasks_for(Index threads, Index shared_boxes) const;
  BufferSizes thread_sizes(const PointLayout& input, const PointLayout& output,
                           const WinogradWeights& weights) const {
    const Index inputs = sizes_.shares_input ? 0 : job_.correlation.input.channels;
    return {std::max(tiles_.staged_elements(inputs, output.block), weights.staged_elements()),
            output.elements(1), output.row_stride + job_.kernels.lanes,
            sizes_.shares_input ? weights.block_elements()
                                : input.elements(job_.correlation.input.channels)};
  }
  Index shared_elements() const {
    return sizes_.shares_input ? input_.elements(job_.correlation.input.channels)
                               : packed_elements();
  }
  bool run_with(const Epilogue* epilogue, const Operands& operands, Address packed,
                Team team) const;
  void search_box(Shared& shared, Range groups, Index box) const;
  void run_on_shared_input(Shared& shared, Address points, Team team) const;

  const Squares shape_ = *squares_of(job_);
  const double needed_share_ = shape_.needed_share();
  const WinogradSizes sizes_ = choose_sizes(job_, shape_);
  const WinogradTiles tiles_{job_, shape_, sizes_.squares, sizes_.wanted_boxes};
  const Split rounds_{tiles_.boxes(), 1,
                      (sizes_.rows + tiles_.output_rows() / 3) / tiles_.output_rows()};
  const PointLayout input_ = tiles_.input_points(rounds_.largest(), sizes_.ic_block);
  const PointLayout output_ = tiles_.output_points(rounds_.largest(), sizes_.oc_block);
  const WinogradWeights weights_{job_, tiles_, input_, output_, sizes_.oc_block, sizes_.ic_block};
};

WinogradCorrelate::Tasks WinogradCorrelate::tasks_for(Index threads, Index shared_boxes) const {
  const Index outputs = job_.correlation.output.channels;
  if (sizes_.shares_input) {  // For one round and one piece of the groups.
    Tasks tasks{Split(outputs, job_.kernels.lanes, sizes_.oc_block), {}, Split(shared_boxes, 1)};
    while (tasks.outputs.divisible() && !keeps_busy(tasks.count(), threads)) tasks.outputs.divide();
    // The last resort, since each piece of the round transforms the weights again.
    while (tasks.rounds.divisible() && tasks.count() + tasks.outputs.pieces() <= threads)
      tasks.rounds.add_piece();
    return tasks;
  }
  Tasks tasks{Split(outputs, sizes_.oc_block), tiles_.groups(), rounds_};
  // Shorter rounds read the weights more often, and each piece of the outputs transforms the input.
  while (!keeps_busy(tasks.count(), threads)) {
    const bool long_rounds = tasks.rounds.largest() * tiles_.output_rows() > kLeastRoundRows / 2;
    if (tasks.rounds.divisible() && (long_rounds || !tasks.outputs.divisible())) {
      tasks.rounds.add_piece();
    } else if (tasks.outputs.divisible()) {
      tasks.outputs.add_piece();
    } else {
      break;
    }
  }
  return tasks;
}

struct WinogradCorrelate::Shared {
  Views views;
  Tasks tasks;
  Address packed;
  FlatRows flat_rows;
  const Epilogue* epilogue;
  // With a shared input: what the points now hold.
  Address input_points;
  Range groups, boxes;
  std::atomic<bool> finite{true};
};

// The boxes of the first sheet share out the input among them, each about where it has just read.
void WinogradCorrelate::search_box(Shared& shared, Range groups, Index box) const {
  if (box % shape_.sheets() != 0) return;
  const View& input = shared.views.input;
  Box part = tiles_.box(box);
  for (int a = 1; a < kCoordinates; ++a) {
    const Index share = ceil_div(input.size[a], shape_.extents[a]);
    const Index begin = std::min(input.size[a], part.origin[a] * share);
    part.size[a] = std::min(input.size[a] - begin, part.size[a] * share);
    part.origin[a] = begin;
  }
  shared.flat_rows.search(input, groups, part);
}

class WinogradCorrelate::Worker {
 public:
  Worker(const WinogradCorrelate& plan, Shared& shared) : plan_(plan), shared_(shared) {}

  void run(Index task) {
    if (!shared_.finite) return;
    const Tasks& tasks = shared_.tasks;
    Index digits = task;
    const Range outputs = tasks.outputs[take_digit(digits, tasks.outputs.pieces())];
    const bool own_input = !shared_.input_points;
    groups_ = own_input ? tasks.groups[take_digit(digits, tasks.groups.pieces())] : shared_.groups;
    boxes_ = tasks.rounds[digits];
    if (!own_input) {
      first_row_ = boxes_.begin * tiles_.input_rows();
      boxes_.begin += shared_.boxes.begin;
    }
    squares_.update(tiles_, boxes_, input_, output_);
    if (own_input) expand_input(outputs.begin == 0);
    for (Range some{outputs.begin, 0}; some.end() < outputs.end();) {
      // Packed weights are in whole oc_blocks, which these channels may begin within.
      const Index end =
          shared_.packed ? round_up(some.end() + 1, plan_.sizes_.oc_block) : outputs.end();
      some = {some.end(), std::min(end, outputs.end()) - some.end()};
      if (own_input) prefetch_next(task, some, some.end() == outputs.end());
      for (Index group = 0; group < groups_.size; ++group) multiply(group, some);
      contract(some);
    }
    if (streams_) finish_streaming();
  }

 private:
  // Queues where these outputs go and, with the last ones, the input of the following task.
  void prefetch_next(Index task, Range outputs, bool last) {
    const Tasks& tasks = shared_.tasks;
    queue_.clear();
    for (Index box = boxes_.begin; box < boxes_.end() && !streams_; ++box) {
      tiles_.prefetch_output(views_.output, {box, groups_, outputs}, queue_);
    }
    Index next = task + 1;
    if (last && next < tasks.count() && take_digit(next, tasks.outputs.pieces()) == 0) {
      const Range groups = tasks.groups[take_digit(next, tasks.groups.pieces())];
      const Range boxes = tasks.rounds[next];
      for (Index box = boxes.begin; box < boxes.end(); ++box) {
        tiles_.prefetch_input(views_.input, {box, groups, channels_}, queue_);
      }
    }
    prefetch_ = queue_.spread_over(fmas_of(outputs, channels_.size * groups_.size));
  }

  Index columns_of(Range outputs) const {
    return ceil_div(output_.thin ? output_.group_stride : outputs.size, kernels_.lanes);
  }
  Index fmas_of(Range outputs, Index inputs) const {
    const Index terms = inputs * input_.part_count() * plan_.job_.correlation.axes[0].taps;
    return static_cast<Index>(plan_.needed_share_ *
                              real(kPoints * boxes_.size * tiles_.output_rows() * terms *
                                   columns_of(outputs) * weights_.panels()));
  }

  void expand_input(bool searches) const {
    for (Index i = 0; i < boxes_.size; ++i) {
      tiles_.expand_input(views_.input, {boxes_.begin + i, groups_, channels_}, scratch_[kStaging],
                          input_points_.from(i * tiles_.input_rows()));
      if (searches) plan_.search_box(shared_, groups_, boxes_.begin + i);
    }
  }

  // Unless they are packed, transforms them, and queues the ones that follow.
  Address weights_of(Index group, Range outputs, Range inputs) {
    if (has_transformed_weights_)
      return weights_.packed_block(shared_.packed, group, outputs.begin, inputs.begin);
    if (shared_.packed) {
      queue_.clear();
      weights_.expand_ordered(plan_.weights_, shared_.packed, group, outputs, inputs,
                              scratch_[kWeights], queue_);
      prefetch_ = queue_.spread_over(fmas_of(outputs, inputs.size));
      return scratch_[kWeights];
    }
    const View& weights = views_.weights;
    weights_.expand(weights, group, outputs, inputs, scratch_[kStaging], scratch_[kWeights]);
    const Range next_outputs = inputs.end() < channels_.size
                                   ? outputs
                                   : next_block(outputs, outputs.size, {0, weights.channels}, {});
    const Range next_inputs = next_block(inputs, plan_.sizes_.ic_block, channels_, channels_);
    queue_.clear();
    queue_.add(weights, weight_region(weights, {group, 1}, next_outputs, next_inputs));
    prefetch_ = queue_.spread_over(fmas_of(outputs, inputs.size));
    return scratch_[kWeights];
  }

  // `group` counts from the task's first.
  void multiply(Index group, Range outputs) {
    for_each_block(channels_, plan_.sizes_.ic_block, [&](Range inputs) {
      const Address block = weights_of(groups_.begin + group, outputs, inputs);
      PanelProduct product{.columns = columns_of(outputs),
                           .b_step = weights_.row_stride(),
                           .start = inputs.begin == 0 ? Start::zero : Start::previous,
                           .next_a_elements = input_.point_stride,
                           .prefetch = prefetch_};
      const Points a =
          input_points_.at_channel(inputs.begin).from(first_row_, group * input_.group_stride);
      const Points c =
          Points{output_, scratch_[kOutputPoints]}.from(0, group * output_.group_stride);
      for (Index point = 0; point < kPoints; ++point) {
        const SquareLists::List& squares = squares_.of(point);
        const std::vector<StepRun>& steps = weights_.steps(kind_of(point), inputs.size);
        product.a = a.of(point).data;
        product.next_a = a.of(point + 1).data;
        product.rows = squares.needed.data();
        product.row_count = std::ssize(squares.needed);
        product.runs = steps.data();
        for (Index panel = 0; panel < weights_.panels(); ++panel) {
          const bool needed =
              weights_.panels() == 1 || tiles_.shape().needs_part(kind_of(point), panel);
          if (!needed && inputs.begin > 0) continue;
          product.b = weights_.panel(block, point, panel).data;
          product.next_b = weights_.panel(block, point, panel + 1).data;
          product.c = (c.of(point) + panel * output_.part_stride).data;
          product.run_count = needed ? std::ssize(steps) : 0;
          kernels_.multiply_panels(product);
          if (inputs.begin == 0)
            zero_rows(kernels_, product, squares.spare.data(), std::ssize(squares.spare));
        }
      }
    });
  }

  void contract(Range outputs) const {
    const Address bias = views_.bias.data ? scratch_[kBias] : Address();
    // In ascending order, so that each thin part covers the spare lanes of the one before.
    for (Index i = 0; bias && i < groups_.size * output_.part_count(); ++i) {
      const Index group = i / output_.part_count();
      load_tile(
          kernels_, views_.bias, box_region({groups_.begin + group, 1}, outputs),
          {{plan_.job_.blocking(), 1, outputs.size, {1, 1, 1, 1}, kernels_.dtype},
           bias + group * output_.group_stride + i % output_.part_count() * output_.part_stride});
    }
    for (Index i = 0; i < boxes_.size; ++i) {
      const Points points = Points{output_, scratch_[kOutputPoints]}.from(i * tiles_.output_rows());
      const Place place{boxes_.begin + i, groups_, outputs};
      if (!tiles_.contract_output(views_.output, place, scratch_[kStaging], points, bias, streams_))
        shared_.finite = false;
      if (shared_.epilogue != nullptr)
        shared_.epilogue->apply(views_.output, tiles_.output_region(place));
    }
  }

  const WinogradCorrelate& plan_;
  Shared& shared_;
  const Views& views_ = shared_.views;
  const WinogradTiles& tiles_ = plan_.tiles_;
  const Kernels& kernels_ = plan_.job_.kernels;
  const Range channels_{0, views_.input.channels};
  // Tasks that are cut for many threads need less than the plan allows for.
  const Index most_boxes_ = shared_.tasks.rounds.largest();
  const PointLayout input_ =
      shared_.input_points ? plan_.input_ : tiles_.input_points(most_boxes_, plan_.sizes_.ic_block);
  const PointLayout output_ = tiles_.output_points(
      most_boxes_, std::min(plan_.sizes_.oc_block, shared_.tasks.outputs.largest()));
  const bool has_transformed_weights_ = shared_.packed && !plan_.sizes_.shares_input;
  const std::optional<WinogradWeights> own_weights_ =
      has_transformed_weights_
          ? std::nullopt
          : std::make_optional<WinogradWeights>(plan_.job_, tiles_, input_, output_, output_.block,
                                                plan_.sizes_.ic_block);
  const WinogradWeights& weights_ = own_weights_ ? *own_weights_ : plan_.weights_;
  const Scratch scratch_{Scratch::Kind::thread, plan_.thread_sizes(input_, output_, weights_),
                         kernels_.dtype};
  const Points input_points_{input_,
                             shared_.input_points ? shared_.input_points : scratch_[kInputPoints]};
  const bool streams_ = shared_.epilogue == nullptr && tiles_.streams(views_.output, output_);
  Range groups_, boxes_;
  Index first_row_ = 0;  // Among the input's points.
  SquareLists squares_;
  PrefetchQueue queue_;
  Prefetch* prefetch_ = nullptr;
};

void WinogradCorrelate::run_on_shared_input(Shared& shared, Address points, Team team) const {
  note("shared input");
  const View& input = shared.views.input;
  const Index block =
      std::max<Index>(1, job_.block_of(input.channels) / sizes_.ic_block) * sizes_.ic_block;
  const Index blocks = ceil_div(input.channels, block);
  const auto expand = [&](const NextTask& next) {
    const Scratch scratch(Scratch::Kind::thread, {tiles_.staged_elements(input.channels, 0)},
                          job_.kernels.dtype);
    for (Index task = next(); task >= 0; task = next()) {
      const Range channels = block_at(take_digit(task, blocks), block, input.channels);
      const Index box = shared.boxes.begin + task;
      tiles_.expand_input(
          input, {box, shared.groups, channels}, scratch[0],
          Points{input_, points}.at_channel(channels.begin).from(task * tiles_.input_rows()));
      if (channels.begin == 0) search_box(shared, shared.groups, box);
    }
  };
  shared.input_points = points;
  for (Index i = 0; i < rounds_.pieces() * tiles_.groups().pieces(); ++i) {
    shared.groups = tiles_.groups()[i / rounds_.pieces()];
    shared.boxes = rounds_[i % rounds_.pieces()];
    shared.tasks = tasks_for(team.working, shared.boxes.size);
    run_workers(shared.boxes.size * blocks, team, expand);
    run_tasks<Worker>(shared.tasks.count(), team, *this, shared);
  }
}

Plan WinogradCorrelate::describe() const {
  return {
      .tiles = tiles_.describe(rounds_.largest()) + ", " + std::to_string(sizes_.ic_block) +
               " channels in, " + std::to_string(sizes_.oc_block) + " out, shared " +
               (sizes_.shares_input ? "input" : "weights"),
      .tasks = tasks_for(wanted_tasks(job_.cycles), rounds_.largest()).count(),
      .thread_bytes = scratch_bytes(thread_sizes(input_, output_, weights_), job_.kernels.dtype),
      .shared_bytes = shared_elements() * job_.element_bytes()};
}

bool WinogradCorrelate::run_with(const Epilogue* epilogue, const Operands& operands, Address packed,
                                 Team team) const {
  Shared shared{job_.views(operands), tasks_for(team.working, rounds_.largest()), packed,
                FlatRows(job_), epilogue};
  if (!mending_pays(job_) && shared.flat_rows.look_common(shared.views.input)) {
    note("too flat");
    return false;
  }
  {
    const bool needs_scratch = sizes_.shares_input || !packed;
    const Scratch scratch(Scratch::Kind::shared, {needs_scratch ? shared_elements() : 0},
                          job_.kernels.dtype);
    if (sizes_.shares_input) {
      run_on_shared_input(shared, scratch[0], team);
    } else {
      if (!packed) pack(shared.views.weights, shared.packed = scratch[0], team);
      run_tasks<Worker>(shared.tasks.count(), team, *this, shared);
    }
  }
  if (shared.finite) make_flat_outputs_exact(job_, shared.views, shared.flat_rows, epilogue, team);
  return shared.finite;
}

}  // namespace

const Implementation kWinogradCorrelate = {estimate_winograd, make_driver<WinogradCorrelate>};

}  // namespace tileconv::cpu
