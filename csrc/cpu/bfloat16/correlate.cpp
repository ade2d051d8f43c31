// A product whose rows are positions and whose columns are output channels. A task stages all the
// channels of its box, so each sum is taken in one go, and rounded as it leaves the registers.
// Spare terms are zeros on both sides, and spare rows and columns are dropped: no NaN spreads.
#include <algorithm>
#include <string>
#include <vector>

#include "cpu/bfloat16/bfloat16.h"
#include "cpu/driver/halo.h"
#include "cpu/driver/tasks.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/prefetch.h"

namespace tileconv::cpu {

// Spare terms would keep a tensor from being read in place, so a width that divides is worth a few
// more steps.
Index block_width(Index channels) {
  constexpr Index kLeastWidth = 20;
  for (Index width = kMostDepth; width >= kLeastWidth; width -= 2) {
    if (channels % width == 0) return width;
  }
  return Split(channels + channels % 2, 2, kMostDepth).largest();
}

bool reads_in_place(const Job& job) {
  const TensorLayout& input = job.correlation.input;
  const auto& [images, depth, height, width] = input.size;
  return job.correlation.pointwise() && input.channel_stride == 1 && depth * height == 1 &&
         input.channels % block_width(input.channels) == 0 &&
         (images == 1 || width == 1 || input.stride[0] == width * input.stride[kWidth]);
}

namespace {

constexpr DType kType = DType::bfloat16;
constexpr Index kBytes = element_bytes(kType);
constexpr Index kMostListed = 4096;  // Rows of a box.
constexpr Index kMostOutputs = 1024, kMostStagedOutputs = 128;
constexpr Index kInputsPackedAtOnce = 128;  // They stay in the cache until they are interleaved.
constexpr Index kBoxesToShareWeights = 3;

enum Buffer : std::uint8_t { kInput, kWeights, kOutput, kBias };

class PairCorrelate final : public Driver {
 public:
  explicit PairCorrelate(const Job& job);

  Plan describe() const override {
    return {.tiles = tasks_.grid.describe() + " positions, steps of " + std::to_string(depth_) +
                     " terms, " + std::to_string(oc_block_) + " channels out, on " + unit_.name,
            .tasks = tasks_.shared_out(wanted_tasks(job_.cycles)).count(),
            .thread_bytes = scratch_bytes(thread_sizes(false), kType),
            .shared_bytes = packed_values() * kBytes};
  }
  Index table_bytes() const override {
    return correlation_.taps() * inputs_ / depth_ * Index{sizeof(Step)} +
           volume(phases_) * Index{sizeof(PhaseSteps)};
  }
  Index packed_elements() const override { return packed_values() * kBytes / job_.element_bytes(); }
  void pack(const View& weights, Address packed, Team team) const override;
  bool run(const Operands& operands, Address packed, Team team) const override;

 private:
  class Worker;
  struct PhaseSteps {
    Coordinates phase;
    std::vector<Step> steps;
  };

  Index packed_values() const { return job_.problem.groups * panels_ * panel_values_; }
  BufferSizes thread_sizes(bool is_packed) const {
    // The dropped rows of a band may lie beyond the tile. A float32 bias takes two values' room.
    const Index beyond = one_position_ ? 0 : (unit_.band - 1) * row_stride_;
    return {input_in_place_ ? 0 : input_.elements + beyond,
            is_packed ? 0 : oc_block_ / kPanelWidth * panel_values_, output_.elements,
            2 * oc_block_};
  }
  Index choose_oc_block() const;
  Grid choose_grid() const;
  TileLayout lay_out_panel() const;
  void join_steps();
  void pack_panel(const View& weights, Index group, Index panel, Range inputs, Address to) const;

  const UnitKernels& unit_ = *job_.unit;
  const Correlation& correlation_ = job_.correlation;
  const Coordinates phases_ = correlation_.phase_counts();
  const Index width_ = block_width(correlation_.input.channels);
  const Index inputs_ = round_up(correlation_.input.channels, width_);
  const Index panels_ = ceil_div(correlation_.output.channels, kPanelWidth);
  const Index panel_values_ = job_.problem.taps() * inputs_ * kPanelWidth;
  const bool input_in_place_ = reads_in_place(job_);
  const bool output_in_place_ = correlation_.output.channel_stride == 1;
  const Index oc_block_ = choose_oc_block();
  const Tasks tasks_{choose_grid(), Split(job_.problem.groups, 1, 1),
                     Split(correlation_.output.channels, unit_.columns)};
  const Halo halo_{correlation_, tasks_.grid.largest(), false};
  const TileLayout input_ = input_in_place_
                                ? TileLayout({.width = width_}, correlation_.input)
                                : TileLayout({.width = width_}, 1, inputs_, halo_.size(), kType);
  const Coordinates input_stride_ = scaled(input_.stride, halo_.advance());
  const bool one_position_ = volume(correlation_.extents()) == correlation_.extents()[0];
  const Index row_stride_ = input_stride_[one_position_ ? 0 : kWidth];
  const TileLayout output_ = output_in_place_
                                 ? TileLayout({}, correlation_.output)
                                 : TileLayout({.width = oc_block_}, 1, oc_block_,
                                              scaled(tasks_.grid.largest(), phases_), kType);
  const TileLayout panel_ = lay_out_panel();
  std::vector<PhaseSteps> steps_;
  Index depth_ = width_;
};

PairCorrelate::PairCorrelate(const Job& job) : Driver(job) {
  for_each_position(phases_, [&](const Coordinates& phase) {
    std::vector<Step>& steps = steps_.emplace_back(PhaseSteps{phase}).steps;
    for (const Step& tap : halo_.tap_offsets(correlation_, phase, input_, panel_)) {
      for (Index channel = 0; channel < inputs_; channel += width_) {
        steps.push_back({tap.a + input_.offset(0, channel), tap.b + channel * kPanelWidth});
      }
    }
  });
  join_steps();
}

Index PairCorrelate::choose_oc_block() const {
  const Index fitting = unit_.tile_bytes / 2 / (panel_values_ / kPanelWidth * kBytes);
  const Index most = std::min(fitting, output_in_place_ ? kMostOutputs : kMostStagedOutputs);
  return Split(panels_ * kPanelWidth, unit_.columns, most).largest();
}

Grid PairCorrelate::choose_grid() const {
  const Index staged_output = output_in_place_ ? 0 : oc_block_ * volume(phases_) * kBytes;
  const auto halo_of = [this](const Coordinates& box) {
    return Halo::size_at_most(correlation_, box, false);
  };
  constexpr Index kTwoBands = 32;
  return Grid({.extents = correlation_.extents(),
               .staged = halo_of,
               .staged_cost = real(inputs_ * kBytes),
               .own_cost = real(std::max(staged_output, unit_.tile_bytes / kMostListed)),
               .budget = real(unit_.tile_bytes),
               .planar = correlation_.planar(),
               .width_unit = correlation_.pointwise() ? kTwoBands : 1,
               .least_cell = kTwoBands});
}

// Before it is interleaved, a panel is [tap][input channel][output channel].
TileLayout PairCorrelate::lay_out_panel() const {
  const Coordinates& size = correlation_.weights.size;
  TileLayout layout({.width = kPanelWidth}, 1, kPanelWidth, {size[1], size[2], size[3], inputs_},
                    kType);
  std::ranges::rotate(layout.stride, layout.stride.begin() + kWidth);
  return layout;
}

// With few channels, neighbouring taps make one deeper step.
void PairCorrelate::join_steps() {
  for (Index together = kMostDepth / width_; together > 1; --together) {
    const auto can_join = [&](const PhaseSteps& phase) {
      const std::vector<Step>& steps = phase.steps;
      for (Index i = 1; i < std::ssize(steps); ++i) {
        const bool follows = steps[i].a == steps[i - 1].a + width_ &&
                             steps[i].b == steps[i - 1].b + width_ * kPanelWidth;
        if (i % together != 0 && !follows) return false;
      }
      return std::ssize(steps) % together == 0;
    };
    if (!std::ranges::all_of(steps_, can_join)) continue;
    for (auto& [phase, steps] : steps_) {
      for (Index i = 0; i * together < std::ssize(steps); ++i) steps[i] = steps[i * together];
      steps.resize(steps.size() / together);
    }
    depth_ = together * width_;
    return;
  }
}

void PairCorrelate::pack_panel(const View& weights, Index group, Index panel, Range inputs,
                               Address to) const {
  const Range outputs = block_at(panel, kPanelWidth, weights.channels);
  const Address first = to + inputs.begin * kPanelWidth;
  load_tile(*unit_.moves, weights, weight_region(weights, {group, 1}, outputs, inputs),
            {panel_, first});
  for (Index tap = 0; tap < job_.problem.taps(); ++tap) {
    unit_.interleave((first + tap * inputs_ * kPanelWidth).data, inputs.size);
  }
}

void PairCorrelate::pack(const View& weights, Address packed, Team team) const {
  const Index blocks = ceil_div(inputs_, kInputsPackedAtOnce);
  for_each_task(weights.groups * panels_ * blocks, team.for_bytes(packed_values() * kBytes),
                [&](Index task) {
                  const Index block = take_digit(task, blocks);
                  pack_panel(weights, task / panels_, task % panels_,
                             block_at(block, kInputsPackedAtOnce, inputs_),
                             Address(packed.data, kType) + task * panel_values_);
                });
}

class PairCorrelate::Worker {
 public:
  Worker(const PairCorrelate& plan, const Tasks& tasks, const Views& views, Address packed)
      : plan_(plan), tasks_(tasks), views_(views), packed_(packed.data, kType) {}

  void run(Index number) {
    task_ = tasks_[number];
    following_ = tasks_[std::min(number + 1, tasks_.count() - 1)];  // If no other thread takes it.
    const Address input = stage_input();
    for_each_block(task_.outputs, plan_.oc_block_, [&](Range outputs) {
      const Box& box = task_.box;
      const Box results{scaled(box.origin, plan_.phases_), scaled(box.size, plan_.phases_)};
      const Region region = box_region(task_.groups, outputs, results);
      Prefetch* const prefetch = prefetch_next(region);
      if (plan_.output_in_place_) {
        const Tile whole{plan_.output_, views_.output.data};
        multiply(input, whole.from(task_.groups.begin, outputs.begin, results.origin).data, outputs,
                 prefetch);
      } else {
        note("pairs with a staged output");
        multiply(input, scratch_[kOutput], outputs, prefetch);
        store_tile(*unit_.moves, views_.output, region, {plan_.output_, scratch_[kOutput]});
      }
    });
  }

 private:
  Address stage_input() const {
    if (plan_.input_in_place_) {
      note("pairs in place");
      return Tile{plan_.input_, views_.input.data}
          .from(task_.groups.begin, 0, task_.box.origin)
          .data;
    }
    plan_.halo_.for_each_region(
        task_.groups, {0, views_.input.channels}, task_.box, [&](const Region& region) {
          load_tile(*unit_.moves, views_.input, region, {plan_.input_, scratch_[kInput]});
        });
    return scratch_[kInput];
  }

  Index first_packed(const Task& task, Range outputs) const {
    return (task.groups.begin * plan_.panels_ + outputs.begin / kPanelWidth) * plan_.panel_values_;
  }

  Address weights_for(Range outputs) const {
    if (packed_) return packed_ + first_packed(task_, outputs);
    for (Index panel = 0; panel * kPanelWidth < outputs.size; ++panel) {
      for_each_block({0, plan_.inputs_}, kInputsPackedAtOnce, [&](Range inputs) {
        plan_.pack_panel(views_.weights, task_.groups.begin, outputs.begin / kPanelWidth + panel,
                         inputs, scratch_[kWeights] + panel * plan_.panel_values_);
      });
    }
    return scratch_[kWeights];
  }

  // Queues these results, the next weights, and a share of the next task's input.
  Prefetch* prefetch_next(const Region& results) {
    const Range outputs = results.channels;
    const Task& next = outputs.end() == task_.outputs.end() ? following_ : task_;
    const Range next_outputs = next_block(outputs, plan_.oc_block_, task_.outputs, next.outputs);
    const Index channels = views_.input.channels;
    prefetch_.clear();
    prefetch_.add(views_.output, results);
    if (packed_) {
      prefetch_.add(packed_ + first_packed(next, next_outputs),
                    ceil_div(next_outputs.size, kPanelWidth) * plan_.panel_values_);
    } else {
      prefetch_.add(views_.weights,
                    weight_region(views_.weights, next.groups, next_outputs, {0, channels}));
    }
    const Range share = even_piece(channels, ceil_div(task_.outputs.size, plan_.oc_block_),
                                   (outputs.begin - task_.outputs.begin) / plan_.oc_block_);
    plan_.halo_.for_each_region(following_.groups, share, following_.box,
                                [&](const Region& region) { prefetch_.add(views_.input, region); });
    return prefetch_.spread_over(volume(task_.box.size) * plan_.correlation_.taps() * channels *
                                 ceil_div(outputs.size, kSumLanes) / unit_.terms_in_fma);
  }

  void multiply(Address input, Address output, Range outputs, Prefetch* prefetch) {
    const Address bias(scratch_[kBias].data, DType::float32), weights = weights_for(outputs);
    if (views_.bias.data) {
      load_tile(plan_.job_.kernels, views_.bias, box_region(task_.groups, outputs),
                {{{.width = kPanelWidth}, 1, outputs.size, {1, 1, 1, 1}, bias.dtype}, bias});
    }
    if (plan_.depth_ > plan_.width_) note("pairs of joined taps");
    for (const auto& [phase, steps] : plan_.steps_) {
      list_rows(part_of(task_.box, {.size = plan_.correlation_.extents_of(phase)}).size);
      if (rows_.empty()) continue;
      unit_.multiply({.a = input.data,
                      .b = weights.data,
                      .c = (output + dot(phase, plan_.output_.stride)).data,
                      .rows = rows_.data(),
                      .row_count = std::ssize(rows_),
                      .row_stride = plan_.row_stride_,
                      .columns = outputs.size,
                      .panel_stride = plan_.panel_values_,
                      .steps = steps.data(),
                      .step_count = std::ssize(steps),
                      .depth = plan_.depth_,
                      .start = views_.bias.data ? Start::column_bias : Start::zero,
                      .bias = bias.data,
                      .prefetch = prefetch});
    }
  }

  // A band runs on with dropped rows until it meets the next position, or is full.
  void list_rows(const Coordinates& size) {
    if (size == listed_size_) return;
    listed_size_ = size;
    rows_.clear();
    const Coordinates output_stride = scaled(plan_.output_.stride, plan_.phases_);
    Index left_in_band = 0;
    for_each_position(size, [&](const Coordinates& position) {
      const Index in = dot(position, plan_.input_stride_);
      for (; left_in_band > 0 && rows_.back().in + plan_.row_stride_ != in; --left_in_band) {
        rows_.push_back({rows_.back().in + plan_.row_stride_, kDropped});
      }
      rows_.push_back({in, dot(position, output_stride)});
      left_in_band = (left_in_band > 0 ? left_in_band : unit_.band) - 1;
    });
    if (std::ssize(rows_) > volume(size)) note("pairs with dropped rows");
  }

  const PairCorrelate& plan_;
  const Tasks& tasks_;
  const Views& views_;
  const Address packed_;
  const UnitKernels& unit_ = plan_.unit_;
  const Scratch scratch_{Scratch::Kind::thread, plan_.thread_sizes(packed_.data != nullptr), kType};
  PrefetchQueue prefetch_;
  Task task_, following_;
  std::vector<Line> rows_;
  Coordinates listed_size_{};
};

bool PairCorrelate::run(const Operands& operands, Address packed, Team team) const {
  const Views views = job_.views(operands);
  const Tasks tasks = tasks_.shared_out(team.working);
  const bool packs = !packed && tasks.boxes() >= kBoxesToShareWeights;
  const Scratch shared(Scratch::Kind::shared, {packs ? packed_values() : 0}, kType);
  if (packs) {
    note("pairs with shared weights");
    pack(views.weights, packed = shared[0], team);
  }
  run_tasks<Worker>(tasks.count(), team, *this, tasks, views, packed);
  return true;
}

}  // namespace

const Implementation kPairCorrelate = {estimate_pairs, make_driver<PairCorrelate>};

}  // namespace tileconv::cpu
