// Correlates tile by tile, for any shape. A task stages an ic_block of its box, and multiplies that
// by one oc_block of weights after another. The order of each sum depends on the ic_block alone.
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "cpu/direct/direct.h"
#include "cpu/direct/padding_regions.h"
#include "cpu/direct/sparsity.h"
#include "cpu/direct/tiles.h"
#include "cpu/direct/weights.h"
#include "cpu/driver/fusing_driver.h"
#include "cpu/driver/tasks.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// Further bounds that keep an ic_block small.
constexpr Index kMostChannelsOfGroups = 16;
constexpr Index kMostStepsOfAllPhases = 16384;
// Skipping zeros takes wider oc_blocks, and has no sums in registers to keep for longer.
constexpr Index kSparseBlockSteps = 256;
// The sums that a task carries from one ic_block to the next.
constexpr Index kCarriedBytes = 1 << 20;
// Weights that fewer boxes use are packed just before each product, and so come from the cache.
constexpr Index kBoxesToShareWeights = 3;

enum Buffer : std::uint8_t { kInput, kWeights, kOutput, kBias };

Index choose_ic_block(const Job& job) {
  const Correlation& correlation = job.correlation;
  const Blocking blocks = input_blocking(job);
  const Index used_taps = std::max<Index>(1, correlation.taps());
  const Index staged_taps = std::max<Index>(1, job.problem.taps());
  const Index steps = sparsity_of(job).block ? kSparseBlockSteps : kBlockSteps;
  Index most = std::min(steps * volume(correlation.phase_counts()) / used_taps,
                        kMostStepsOfAllPhases / staged_taps);
  if (blocks.across_groups) most = std::min(most, kMostChannelsOfGroups);
  most = std::min(most, blocks.width > 1 ? kBlockSteps : kMostPlanes);
  return std::max<Index>(1,
                         Split(correlation.input.channels, blocks.channel_unit(), most).largest());
}

// Outputs that sum over the same taps: a phase, or one of its padding regions.
struct TapSet {
  Coordinates phase;
  Box outputs;
  Index taps;
  // A short last ic_block takes the first of `steps`, unless it is ragged.
  std::vector<Step> steps, ragged_steps;
};

class DirectCorrelate final : public FusingDriver {
 public:
  explicit DirectCorrelate(const Job& job);

  Plan describe() const override;
  Index table_bytes() const override {
    Index taps = 0;
    for (const TapSet& set : tap_sets_) taps += set.taps;
    return (ic_block_ + ragged_block()) * taps * Index{sizeof(Step)} +
           std::ssize(tap_sets_) * Index{sizeof(TapSet)};
  }
  Index packed_elements() const override { return weights_.packed_elements(); }
  void pack(const View& weights, Address packed, Team team) const override {
    weights_.pack(weights, packed, team);
  }
  Fusible fusible() const override {
    if (job_.vectors != VectorAxis::channels || correlation_.input.groups > 1) return {};
    return {.prologue = tiles_.input_in_place() &&
                        TileNorm::suits(job_.kernels, correlation_.input) &&
                        activated_elements() > 0,
            .moments = job_.has_compute_type() && tasks_.has_enough_boxes(job_.cycles)};
  }
  bool run_fused(const Fusion& fusion, const Operands& operands, Address packed,
                 Team team) const override {
    return run_between(fusion, nullptr, operands, packed, team);
  }
  bool run_before(const Epilogue& epilogue, const Operands& operands, Address packed,
                  Team team) const override {
    return run_between({}, &epilogue, operands, packed, team);
  }

 private:
  class Worker;

  bool run_between(const Fusion& fusion, const Epilogue* epilogue, const Operands& operands,
                   Address packed, Team team) const;

  bool carries_sums() const { return ic_block_ < correlation_.input.channels; }
  bool stores_pairs() const {
    return !job_.by_position() && correlation_.pointwise() &&
           oc_block_ % (2 * job_.kernels.lanes) == 0;
  }
  // With vectors across positions, each phase has a staged tile of its own.
  bool phases_apart() const { return job_.by_position() && !output_in_place_; }
  Index output_elements() const {
    return output_.elements * (phases_apart() ? volume(phases_) : 1);
  }
  Index activated_elements() const {
    return mirrored_elements(correlation_.input, tiles_.grid().largest());
  }
  BufferSizes thread_sizes(bool with_prologue = false) const {
    return {with_prologue ? activated_elements() : tiles_.input().elements,
            weights_.layout().elements, output_elements(), bias_.elements};
  }
  // The channels of the last ic_block, if it is short and ends within the input's blocking.
  Index ragged_block() const {
    const Index rest = correlation_.input.channels % ic_block_;
    return rest % tiles_.input().blocking.channel_unit() == 0 ? 0 : rest;
  }
  std::vector<Step> list_steps(const std::vector<Step>& taps, Index channels) const;
  void list_tap_sets();

  const Correlation& correlation_ = job_.correlation;
  const Coordinates phases_ = correlation_.phase_counts();
  const Index ic_block_ = choose_ic_block(job_);
  const Sparsity sparsity_ = sparsity_of(job_);
  const Index oc_block_ = sparsity_.block.value_or(job_.block_of(correlation_.output.channels));
  const Split groups_ = groups_together(job_);
  const DirectTiles tiles_{job_, {groups_.largest(), ic_block_, oc_block_}, 1};
  const DirectWeights weights_{job_, groups_.largest(), oc_block_, ic_block_};
  const TileLayout bias_{
      job_.blocking(), groups_.largest(), oc_block_, {1, 1, 1, 1}, job_.kernels.dtype};
  const bool output_in_place_ = tiles_.usable_in_place(correlation_.output);
  TileLayout output_ = output_in_place_ ? TileLayout(job_.blocking(), correlation_.output)
                                        : tiles_.output_layout(oc_block_);
  Tasks tasks_{tiles_.grid(), groups_, Split(correlation_.output.channels, oc_block_)};
  std::vector<TapSet> tap_sets_;
  std::vector<Line> channels_;  // Of an oc_block.
};

DirectCorrelate::DirectCorrelate(const Job& job) : FusingDriver(job) {
  if (carries_sums() && !output_in_place_) {
    const Index blocks = kCarriedBytes / (output_elements() * job.element_bytes());
    tasks_.outputs = Split(correlation_.output.channels, oc_block_, blocks * oc_block_);
    output_ = tiles_.output_layout(tasks_.outputs.largest());
  }
  for (Index channel = 0; channel < oc_block_; channel += job.blocking().channel_unit()) {
    channels_.push_back({weights_.layout().offset(0, channel), output_.offset(0, channel)});
  }
  list_tap_sets();
}

// Neighbouring steps should share their cache lines. So where the input's channels are blocked,
// each tap takes those of a block in turn.
std::vector<Step> DirectCorrelate::list_steps(const std::vector<Step>& taps, Index channels) const {
  const TileLayout& input = tiles_.input();
  std::vector<Step> steps;
  steps.reserve(channels * taps.size());
  for_each_block({0, channels}, input.blocking.channel_unit(), [&](Range block) {
    const Index in_input = input.offset(0, block.begin);
    for (const Step& tap : taps) {
      for (Index i = 0; i < block.size; ++i) {
        const Step step{in_input + i + tap.a,
                        (block.begin + i) * weights_.layout().stride[0] + tap.b};
        steps.push_back(job_.by_position() ? Step{step.b, step.a} : step);
      }
    }
  });
  return steps;
}

void DirectCorrelate::list_tap_sets() {
  // Skipped zeros cover the padding too. Regions would cut the panels of equal windows differently.
  const int padding_axes = sparsity_.block ? 0 : choose_padding_axes(job_).axes;
  for_each_position(phases_, [&](const Coordinates& phase) {
    const auto add = [&](const Box& outputs, const std::vector<Step>& taps) {
      tap_sets_.push_back({phase, outputs, std::ssize(taps), list_steps(taps, ic_block_),
                           list_steps(taps, ragged_block())});
    };
    const std::vector<Step> taps =
        tiles_.halo().tap_offsets(correlation_, phase, tiles_.input(), weights_.layout());
    const Coordinates extents = correlation_.extents_of(phase);
    const std::vector<Box> reaches = reach_of_taps(correlation_, padding_axes, phase);
    if (reaches.empty()) return add({.size = extents}, taps);
    for (const Box& region : padding_regions(extents, reaches)) {
      std::vector<Step> reaching;
      for (std::size_t tap = 0; tap < taps.size(); ++tap) {
        const Box& reach = reaches[tap * reaches.size() / taps.size()];
        if (volume(part_of(region, reach).size) > 0) reaching.push_back(taps[tap]);
      }
      add(region, reaching);
    }
  });
}

class DirectCorrelate::Worker {
 public:
  Worker(const DirectCorrelate& plan, const Tasks& tasks, const Views& views, Address packed,
         const Fusion& fusion, const Epilogue* epilogue)
      : plan_(plan),
        tasks_(tasks),
        views_(views),
        packed_(packed),
        prologue_(fusion.prologue),
        moments_(fusion.moments),
        epilogue_(epilogue) {}

  void run(Index number) {
    task_ = tasks_[number];
    following_ = tasks_[std::min(number + 1, tasks_.count() - 1)];  // If no other thread takes it.
    const Range channels{0, views_.input.channels};
    // Without input channels, the one empty block still gives the output its bias.
    Range inputs{0, std::min(plan_.ic_block_, channels.size)};
    do {
      const Tile input = stage_input(inputs);
      for_each_block(task_.outputs, plan_.oc_block_, [&](Range outputs) {
        const Tile output = output_tile(outputs);
        multiply(input, output, outputs, inputs);
        if (inputs.end() < channels.end()) return;
        if (!plan_.output_in_place_) store(output, outputs);
        if (epilogue_ != nullptr) epilogue_->apply(views_.output, output_region(task_, outputs));
      });
      inputs = next_block(inputs, plan_.ic_block_, channels, channels);
    } while (inputs.begin > 0);
    if (streams_) finish_streaming();
  }

 private:
  Tile stage_input(Range inputs) const {
    const Address buffer = scratch_[kInput];
    if (prologue_ == nullptr)
      return plan_.tiles_.stage_input(views_.input, task_.groups, inputs, task_.box, buffer);
    prologue_->load(views_.input, box_region(task_.groups, inputs, task_.box), buffer,
                    views_.input.stride, nullptr);
    return {plan_.tiles_.input(), buffer};
  }

  Tile output_tile(Range outputs) const {
    if (plan_.output_in_place_) {
      note("output in place");
      return Tile{plan_.output_, views_.output.data}.from(task_.groups.begin, outputs.begin,
                                                          scaled(task_.box.origin, plan_.phases_));
    }
    if (!plan_.carries_sums()) return {plan_.output_, scratch_[kOutput]};
    note("carried sums");
    return Tile{plan_.output_, scratch_[kOutput]}.from(0, outputs.begin - task_.outputs.begin);
  }

  Region output_region(const Task& task, Range outputs) const {
    const Box& box = task.box;
    return box_region(task.groups, outputs,
                      {scaled(box.origin, plan_.phases_), scaled(box.size, plan_.phases_)});
  }

  // Queues what this product's result is stored to, and what the next product stages.
  Prefetch* prefetch_next(Range outputs, Range inputs) {
    const Range channels{0, views_.input.channels};
    const bool last_outputs = outputs.end() == task_.outputs.end();
    const bool last_inputs = inputs.end() == channels.end();
    const Task& next = last_outputs && last_inputs ? following_ : task_;
    const Range next_inputs =
        last_outputs ? next_block(inputs, plan_.ic_block_, channels, channels) : inputs;
    const Range next_outputs = next_block(outputs, plan_.oc_block_, task_.outputs, next.outputs);
    prefetch_.clear();
    // A product that skips zeros reaches all of its result early on, so that is queued sooner.
    const bool is_early = plan_.sparsity_.block && plan_.output_in_place_;
    if (!streams_ && (is_early ? next_inputs.begin == 0 : last_inputs)) {
      prefetch_.add(views_.output,
                    is_early ? output_region(next, next_outputs) : output_region(task_, outputs));
    }
    if (!packed_) {
      prefetch_.add(views_.weights,
                    weight_region(views_.weights, next.groups, next_outputs, next_inputs));
    } else if (job_.weights == Weights::constant && !plan_.weights_.in_place()) {
      // No other pass has just packed them, so they are in no cache.
      prefetch_.add(
          plan_.weights_.tile(views_.weights, packed_, {}, next.groups, next_outputs, next_inputs)
              .data,
          plan_.weights_.layout().elements);
    }
    if (last_outputs) {
      plan_.tiles_.prefetch_input(views_.input, next.groups, next_inputs, next.box, prefetch_);
    }
    return prefetch_.spread_over(volume(task_.box.size) * job_.correlation.taps() * inputs.size *
                                 job_.padded_channels(task_.groups, outputs) / job_.kernels.lanes);
  }

  void multiply(const Tile& input, const Tile& output, Range outputs, Range inputs) {
    const Blocking blocks = job_.blocking();
    const Tile weights = plan_.weights_.tile(views_.weights, packed_, scratch_[kWeights],
                                             task_.groups, outputs, inputs);
    const Tile bias{plan_.bias_, scratch_[kBias]};
    // As if vectors ran across channels or groups: the rows are positions.
    Product product{.columns = plan_.channels_.data(),
                    .column_count = ceil_div(outputs.size, blocks.channel_unit()),
                    .a_has_lanes = blocks.across_groups,
                    .start = inputs.begin == 0 ? Start::zero : Start::previous,
                    .bias_stride = bias.layout.channel_stride,
                    .prefetch = prefetch_next(outputs, inputs),
                    .streams = streams_,
                    .zeros = plan_.sparsity_.zeros};
    if (inputs.begin == 0 && views_.bias.data) {
      load_tile(job_.kernels, views_.bias, box_region(task_.groups, outputs), bias);
      product.start = job_.by_position() ? Start::row_bias : Start::column_bias;
    }
    Index phase_tile = 0;
    for (const TapSet& set : plan_.tap_sets_) {
      const Box part = part_of(task_.box, set.outputs);
      const Index in_output =
          plan_.phases_apart() ? phase_tile++ * output.layout.elements
                               : dot(set.phase, output.layout.stride) +
                                     dot(scaled(part.origin, plan_.phases_), output.layout.stride);
      if (volume(part.size) == 0 || (set.taps == 0 && inputs.begin > 0)) continue;
      set_positions_and_steps(set, part.size, inputs.size, product);
      const bool is_final = inputs.end() == views_.input.channels || set.taps == 0;
      product.moments =
          moments_ != nullptr && is_final ? moments_->of(task_.box_number, outputs.begin) : nullptr;
      for (Index group = 0; group < task_.groups.size; group += blocks.group_unit()) {
        product.a = (input.at(group, 0) + plan_.tiles_.input_offset(part.origin)).data;
        product.b = weights.at(group, 0).data;
        product.c = (output.at(group, 0) + in_output).data;
        product.bias = bias.at(group, 0).data;
        job_.kernels.multiply(job_.by_position() ? with_sides_exchanged(product) : product);
      }
    }
  }

  void set_positions_and_steps(const TapSet& set, const Coordinates& size, Index inputs,
                               Product& product) {
    if (size != listed_size_) {
      const Coordinates& stride = plan_.output_.stride;
      plan_.tiles_.list(size, plan_.phases_apart() ? stride : scaled(stride, plan_.phases_),
                        positions_);
      listed_size_ = size;
    }
    product.rows = positions_.data();
    product.row_count = std::ssize(positions_);
    product.steps = (inputs == plan_.ragged_block() ? set.ragged_steps : set.steps).data();
    product.step_count = inputs * set.taps;
    if (plan_.tiles_.has_sliding_window()) {
      product.row_run = size[kWidth];
      product.step_run = job_.correlation.axes[2].taps;
    }
  }

  // The steps were listed that way round already.
  static Product with_sides_exchanged(Product product) {
    std::swap(product.a, product.b);
    std::swap(product.rows, product.columns);
    std::swap(product.row_count, product.column_count);
    return product;
  }

  void store(const Tile& output, Range outputs) const {
    const Coordinates& phases = plan_.phases_;
    Region region = output_region(task_, outputs);
    if (!plan_.phases_apart() || volume(phases) == 1) {
      return store_tile(job_.kernels, views_.output, region, output);
    }
    // The phases of a row take the place of the groups, so that one copy interleaves them.
    View view = views_.output;
    view.group_stride = std::exchange(view.stride[kWidth], view.stride[kWidth] * phases[kWidth]);
    Tile tile = output;
    tile.layout.group_stride = output.layout.elements;
    const Box& box = task_.box;
    const Index complete =
        std::min(box.size[kWidth], view.size[kWidth] / phases[kWidth] - box.origin[kWidth]);
    for_each_position({task_.groups.size, phases[1], phases[2], 1}, [&](const Coordinates& at) {
      view.data = views_.output.data + (task_.groups.begin + at[0]) * views_.output.group_stride;
      tile.data = output.at(at[0], 0) +
                  (at[1] * phases[2] + at[2]) * phases[kWidth] * output.layout.elements;
      for (const int a : {1, 2})
        region.runs[a] = {box.origin[a] * phases[a] + at[a], box.size[a], phases[a]};
      const auto store_columns = [&](Index first, Index count, Index with_phases) {
        region.groups = {0, with_phases};
        region.runs[kWidth] = {box.origin[kWidth] + first, count, 1, first};
        store_tile(job_.kernels, view, region, tile);
      };
      store_columns(0, complete, phases[kWidth]);
      // A row may end before the last phase.
      if (complete < box.size[kWidth])
        store_columns(complete, 1, view.size[kWidth] % phases[kWidth]);
    });
  }

  const DirectCorrelate& plan_;
  const Tasks& tasks_;
  const Views& views_;
  const Address packed_;
  const Prologue* const prologue_;
  const Moments* const moments_;
  const Epilogue* const epilogue_;
  const Job& job_ = plan_.job_;
  const Scratch scratch_{Scratch::Kind::thread, plan_.thread_sizes(prologue_ != nullptr),
                         job_.kernels.dtype};
  const bool streams_ =
      plan_.output_in_place_ && !plan_.carries_sums() && epilogue_ == nullptr &&
      job_.vectors != VectorAxis::groups &&
      stores_once(plan_.sparsity_.zeros, job_.correlation.taps() * plan_.ic_block_) &&
      worth_streaming(job_.kernels, views_.output, plan_.stores_pairs());
  PrefetchQueue prefetch_;
  Task task_, following_;
  std::vector<Line> positions_;
  Coordinates listed_size_{};
};

Plan DirectCorrelate::describe() const {
  return {.tiles = tasks_.grid.describe() + " positions, " + std::to_string(ic_block_) +
                   " channels in, " + std::to_string(oc_block_) + " out",
          .tasks = tasks_.shared_out(wanted_tasks(job_.cycles)).count(),
          .thread_bytes = scratch_bytes(thread_sizes(), job_.kernels.dtype),
          .shared_bytes = may_share_weights() ? packed_elements() * job_.element_bytes() : 0};
}

bool DirectCorrelate::run_between(const Fusion& fusion, const Epilogue* epilogue,
                                  const Operands& operands, Address packed, Team team) const {
  const Views views = job_.views(operands);
  const Tasks tasks = begin_tasks(tasks_, fusion.moments, team);
  const bool packs = !packed && tasks.boxes() >= kBoxesToShareWeights && may_share_weights();
  const Scratch shared(Scratch::Kind::shared, {packs ? packed_elements() : 0}, job_.kernels.dtype);
  if (packs) {
    note("shared weights");
    pack(views.weights, packed = shared[0], team);
  }
  if (std::ssize(tap_sets_) > volume(phases_)) {
    note(volume(phases_) > 1 ? "padding regions of phases" : "padding regions");
  }
  run_tasks<Worker>(tasks.count(), team, *this, tasks, views, packed, fusion, epilogue);
  return true;
}

}  // namespace

const Implementation kDirectCorrelate = {estimate_direct, make_driver<DirectCorrelate>};

}  // namespace tileconv::cpu
