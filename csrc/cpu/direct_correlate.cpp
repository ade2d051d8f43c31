// Correlates tile by tile, for any shape. A task owns a box of positions, some groups and some
// output channels. It stages a chunk of input channels, and multiplies that by slice after slice of
// weights. The order of each sum depends on the chunk alone.
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu/grid.h"
#include "cpu/halo.h"
#include "cpu/job.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace tileconv::cpu {
namespace {

// A chunk of inputs and a slice of outputs, which share L2 with the slice's weights.
constexpr Index kTileBytes = 320 << 10;
constexpr Index kSliceChannels = 64;
// Steps that spread the cost of reloading the sums, and the bounds that keep a chunk small.
constexpr Index kChunkSteps = 576;
constexpr Index kChunkPlanes = 160;  // Of a planar input: more would leave short rows.
constexpr Index kChunkChannelsOfGroups = 16;
constexpr Index kChunkStepsOfAllPhases = 16384;
// Keeps the table of positions, and a thin layer's tile, in L2.
constexpr Index kMostPositions = 4096;
// The sums that a task carries from chunk to chunk.
constexpr Index kCarriedBytes = 2 << 20;
// Weights are packed once for all threads if this many boxes use them and they fit L3.
constexpr Index kBoxesToShare = 3;
constexpr Index kSharedBytes = 6 << 20;

enum Buffer : std::uint8_t { kInput, kWeights, kOutput, kBias };
enum class Staging : std::uint8_t { in_place, shared, local };

struct Task {
  Range outputs, groups;
  Box box;
};

struct Tiling {
  explicit Tiling(const Job& job);
  bool by_position() const { return job.lanes == Lanes::positions; }
  bool carries_sums() const { return chunk < correlation.input.channels; }
  Index tasks() const { return grid.count() * groups.pieces() * outputs.pieces(); }
  Task task(Index number) const {
    const Range some_outputs = outputs[take_digit(number, outputs.pieces())];
    const Range some_groups = groups[take_digit(number, groups.pieces())];
    return {some_outputs, some_groups, grid[number]};
  }
  BufferSizes thread_sizes() const;
  BufferSizes shared_sizes() const {
    return {weights_staging == Staging::shared ? weights.elements : 0};
  }

  const Job& job;
  const Correlation& correlation;
  const Coordinates phases;
  Index chunk = 1, slice = 1;
  Grid grid;
  Split groups, outputs;
  Halo halo;
  bool input_in_place = false, output_in_place = false;
  Staging weights_staging = Staging::local;
  // With lanes across positions, each phase has an output tile of its own, in the input's strides.
  TileLayout input, weights, output, bias;

 private:
  void choose_boxes(Blocking input_blocks);
  bool usable_in_place(const View& view) const;
  void lay_out_weights();
};

Tiling::Tiling(const Job& job)
    : job(job), correlation(job.correlation), phases(correlation.phase_counts()) {
  const Index vector = job.kernels.lanes;
  const DType dtype = job.kernels.dtype;
  const Blocking blocks = job.blocking();
  const Blocking input_blocks = input_blocking(job.lanes, vector, correlation.input);
  const Index taps = std::max<Index>(1, correlation.taps());
  const Index lanes_of_groups = blocks.group_unit();
  const Index most =
      std::min({kChunkSteps * volume(phases) / taps, kChunkStepsOfAllPhases / taps,
                blocks.across_groups ? kChunkChannelsOfGroups
                                     : (input_blocks.lanes > 1 ? kChunkSteps : kChunkPlanes)});
  chunk = Split(correlation.input.channels, input_blocks.channel_unit(), most).largest();
  chunk = std::max<Index>(1, chunk);
  slice = Split(correlation.output.channels, blocks.channel_unit(),
                blocks.across_groups ? 2 * job.kernels.tile_columns : kSliceChannels)
              .largest();
  choose_boxes(input_blocks);

  const Coordinates box = grid.largest();
  halo = Halo(correlation, box, by_position());
  input_in_place = correlation.pointwise() && job.has_compute_type(correlation.input) &&
                   (job.lanes == Lanes::channels || usable_in_place(correlation.input));
  output_in_place = usable_in_place(correlation.output);
  const Index slack = by_position() ? vector : 0;
  input = input_in_place
              ? TileLayout(blocks.across_groups ? blocks : Blocking{}, correlation.input)
              : TileLayout(input_blocks, groups.largest(), chunk, halo.size(), dtype, slack);

  const Coordinates output_size = by_position() ? halo.size() : scaled(box, phases);
  const Index channel_bytes = round_up(groups.largest(), lanes_of_groups) * job.element_bytes() *
                              volume(output_size) * (by_position() ? volume(phases) : 1);
  const bool bounded = carries_sums() && !output_in_place;
  outputs = Split(correlation.output.channels, slice,
                  bounded ? kCarriedBytes / channel_bytes : correlation.output.channels + slice);
  output = output_in_place
               ? TileLayout(blocks, correlation.output)
               : TileLayout(blocks, groups.largest(), bounded ? outputs.largest() : slice,
                            output_size, dtype, slack);
  bias = TileLayout(blocks, groups.largest(), slice, {1, 1, 1, 1}, dtype);
  lay_out_weights();
}

void Tiling::choose_boxes(Blocking input_blocks) {
  const Blocking blocks = job.blocking();
  groups = Split(correlation.output.groups, blocks.group_unit(),
                 groups_together(correlation, blocks, kTileBytes / job.element_bytes()));
  const auto bytes = [&](Index channels, Index unit) {
    return static_cast<double>(round_up(groups.largest(), blocks.group_unit()) *
                               round_up(channels, unit) * job.element_bytes());
  };
  const double input_bytes = bytes(chunk, input_blocks.channel_unit());
  const double output_bytes =
      bytes(slice, blocks.channel_unit()) * static_cast<double>(volume(phases));
  const Index vector = job.kernels.lanes;
  const double least_bytes = static_cast<double>(kTileBytes) / kMostPositions;
  grid =
      Grid({.extents = correlation.extents(),
            .staged =
                [this](const Coordinates& box) {
                  return Halo::size_at_most(correlation, box, by_position());
                },
            .staged_cost = input_bytes + (by_position() ? output_bytes : 0),
            .own_cost = by_position() ? 0 : std::max(output_bytes, least_bytes),
            .budget = kTileBytes,
            .planar = job.planar(),
            .width_unit = by_position() || (job.planar() && correlation.pointwise()) ? vector : 1});
}

// Whole vectors lie in the tensor just as they would in a tile.
bool Tiling::usable_in_place(const View& view) const {
  const Index vector = job.kernels.lanes;
  if (!job.has_compute_type(view)) return false;
  if (job.lanes == Lanes::groups) return view.group_stride == 1 && view.groups % vector == 0;
  if (job.lanes == Lanes::channels) return view.channel_stride == 1 && view.channels % vector == 0;
  return view.stride[kWidth] == 1 && view.size[kWidth] % vector == 0 && phases[kWidth] == 1;
}

void Tiling::lay_out_weights() {
  const View& view = correlation.weights;
  const DType dtype = job.kernels.dtype;
  const bool rows_are_dense = std::abs(view.stride[0]) <= correlation.taps();
  if (by_position() && job.has_compute_type(view) && volume(phases) == 1 && rows_are_dense) {
    weights_staging = Staging::in_place;
    weights = TileLayout(job.blocking(), view);
    return;
  }
  const auto lay_out = [&](Index group_count, Index channels, Index inner_channels) {
    Coordinates size = view.size;
    size[0] = inner_channels;
    if (volume(phases) == 1) return TileLayout(job.blocking(), group_count, channels, size, dtype);
    // A phase uses few of the taps, so the channels of each tap stay together. An odd number of
    // them spreads the taps over the cache's sets.
    TileLayout layout(job.blocking(), group_count, channels,
                      {size[1], size[2], size[3], inner_channels | 1}, dtype);
    std::ranges::rotate(layout.stride, layout.stride.begin() + kWidth);
    return layout;
  };
  weights = lay_out(view.groups, view.channels, view.size[0]);
  if (grid.count() >= kBoxesToShare && weights.elements * job.element_bytes() <= kSharedBytes) {
    weights_staging = Staging::shared;
  } else {
    weights = lay_out(groups.largest(), slice, chunk);
  }
}

BufferSizes Tiling::thread_sizes() const {
  return {input.elements, weights_staging == Staging::local ? weights.elements : 0,
          output.elements * (by_position() ? volume(phases) : 1), bias.elements};
}

struct Phase {
  Coordinates index;
  Index taps;
  std::vector<Step> steps;  // Channel by channel, so a short chunk uses their beginning.
};

struct Shared {
  Tiling tiling;
  std::vector<Phase> phases;
  Address weights;  // Unless each task packs its own.
};

std::vector<Phase> list_phases(const Tiling& tiling) {
  std::vector<Phase> phases;
  phases.reserve(volume(tiling.phases));
  for_each_position(tiling.phases, [&](const Coordinates& index) {
    const std::vector<Step> taps =
        tiling.halo.tap_offsets(tiling.correlation, index, tiling.input, tiling.weights);
    std::vector<Step> steps;
    steps.reserve(tiling.chunk * taps.size());
    for (Index channel = 0; channel < tiling.chunk; ++channel) {
      const Index in_input = tiling.input.offset(0, channel);
      const Index in_weights = channel * tiling.weights.stride[0];
      for (const Step& tap : taps) {
        const Step step{in_input + tap.a, in_weights + tap.b};
        steps.push_back(tiling.by_position() ? Step{step.b, step.a} : step);
      }
    }
    phases.push_back({index, std::ssize(taps), std::move(steps)});
  });
  return phases;
}

class Worker {
 public:
  explicit Worker(const Shared& shared)
      : shared_(shared),
        tiling_(shared.tiling),
        correlation_(tiling_.correlation),
        kernels_(tiling_.job.kernels),
        scratch_(Scratch::Kind::thread, tiling_.thread_sizes(), kernels_.dtype) {
    const Index unit = tiling_.job.blocking().channel_unit();
    channels_.reserve(ceil_div(tiling_.slice, unit));
    for (Index channel = 0; channel < tiling_.slice; channel += unit) {
      channels_.push_back({tiling_.weights.offset(0, channel), tiling_.output.offset(0, channel)});
    }
  }

  void run(Index number) {
    task_ = tiling_.task(number);
    // A thread mostly takes the tasks in order.
    const Task following = tiling_.task(std::min(number + 1, tiling_.tasks() - 1));
    const Range outputs = task_.outputs;
    const Index channels = correlation_.input.channels;
    Index done = 0;
    do {  // Without input channels, the output still gets its bias.
      const Range chunk{done, std::min(tiling_.chunk, channels - done)};
      const Tile input = stage_input(chunk);
      for_each_slice(outputs, tiling_.slice, [&](Range slice) {
        const Tile output = output_tile(slice, slice.begin - outputs.begin);
        const Tile weights = stage_weights(slice, chunk);
        multiply(input, weights, output, slice, chunk, look_ahead(following, slice, chunk));
        if (chunk.end() == channels && !tiling_.output_in_place) store(output, slice);
      });
      done = chunk.end();
    } while (done < channels);
  }

 private:
  // Queues what this product's result is stored to, and what the next product stages.
  Prefetch* look_ahead(const Task& following, Range slice, Range chunk) {
    const Range channels{0, correlation_.input.channels};
    const bool last_slice = slice.end() == task_.outputs.end();
    const bool last_chunk = chunk.end() == channels.end();
    const Task& next = last_slice && last_chunk ? following : task_;
    const Range next_chunk =
        last_slice ? next_slice(chunk, tiling_.chunk, channels, channels) : chunk;
    lookahead_.clear();
    if (last_chunk) lookahead_.add(correlation_.output, output_region(slice));
    if (tiling_.weights_staging != Staging::shared) {
      const Range outputs = next_slice(slice, tiling_.slice, task_.outputs, next.outputs);
      lookahead_.add(correlation_.weights,
                     weight_region(correlation_.weights, next.groups, outputs, next_chunk));
    }
    if (last_slice) {
      tiling_.halo.for_each_region(next.groups, next_chunk, next.box, [&](const Region& region) {
        lookahead_.add(correlation_.input, region);
      });
    }
    return lookahead_.spread_over(volume(task_.box.size) * correlation_.taps() * chunk.size *
                                  tiling_.job.lanes_for(task_.groups, slice) / kernels_.lanes);
  }

  Region output_region(Range slice) const {
    const Coordinates& phases = tiling_.phases;
    return box_region(task_.groups, slice,
                      {scaled(task_.box.origin, phases), scaled(task_.box.size, phases)});
  }

  Tile stage_input(Range chunk) const {
    const View& view = correlation_.input;
    if (tiling_.input_in_place) {
      return Tile{tiling_.input, view.data}.from(task_.groups.begin, chunk.begin, task_.box.origin);
    }
    const Tile tile{tiling_.input, scratch_[kInput]};
    tiling_.halo.for_each_region(task_.groups, chunk, task_.box, [&](const Region& region) {
      load_tile(kernels_, view, region, tile);
    });
    return tile;
  }

  Tile stage_weights(Range slice, Range chunk) const {
    if (tiling_.weights_staging != Staging::local) {
      return Tile{tiling_.weights, shared_.weights}.from(task_.groups.begin, slice.begin,
                                                         {chunk.begin});
    }
    const View& view = correlation_.weights;
    const Tile tile{tiling_.weights, scratch_[kWeights]};
    load_tile(kernels_, view, weight_region(view, task_.groups, slice, chunk), tile);
    return tile;
  }

  Tile output_tile(Range slice, Index within_task) const {
    if (tiling_.output_in_place) {
      return Tile{tiling_.output, correlation_.output.data}.from(
          task_.groups.begin, slice.begin, scaled(task_.box.origin, tiling_.phases));
    }
    return Tile{tiling_.output, scratch_[kOutput]}.from(0,
                                                        tiling_.carries_sums() ? within_task : 0);
  }

  bool phases_apart() const { return tiling_.by_position() && !tiling_.output_in_place; }

  // False if the phase ends before the box begins.
  bool list_positions_of(const Phase& phase) {
    Coordinates size = task_.box.size;
    for (int a = 0; a < kAxes; ++a) {
      const Index length = correlation_.axes[a].phases[phase.index[a + 1]].axis.output;
      size[a + 1] = std::min(size[a + 1], length - task_.box.origin[a + 1]);
    }
    if (volume(size) == 0) return false;
    if (size != listed_size_) {
      const Coordinates& out = tiling_.output.stride;
      list_positions(size, scaled(tiling_.input.stride, tiling_.halo.advance()),
                     phases_apart() ? out : scaled(out, tiling_.phases),
                     tiling_.by_position() ? kernels_.lanes : 1, positions_);
      listed_size_ = size;
    }
    return true;
  }

  void multiply(const Tile& input, const Tile& weights, const Tile& output, Range slice,
                Range chunk, Prefetch* prefetch) {
    const Blocking blocks = tiling_.job.blocking();
    const Tile bias{tiling_.bias, scratch_[kBias]};
    Start start = chunk.begin == 0 ? Start::zero : Start::previous;
    if (chunk.begin == 0 && correlation_.bias.data) {
      load_tile(kernels_, correlation_.bias, box_region(task_.groups, slice), bias);
      start = tiling_.by_position() ? Start::row_bias : Start::column_bias;
    }
    for (Index p = 0; p < std::ssize(shared_.phases); ++p) {
      const Phase& phase = shared_.phases[p];
      if ((phase.taps == 0 && start == Start::previous) || !list_positions_of(phase)) continue;
      const Index phase_offset =
          phases_apart() ? p * output.layout.elements : dot(phase.index, output.layout.stride);
      for (Index group = 0; group < task_.groups.size; group += blocks.group_unit()) {
        Product product{.a = input.at(group, 0).data,
                        .b = weights.at(group, 0).data,
                        .c = (output.at(group, 0) + phase_offset).data,
                        .rows = positions_.data(),
                        .row_count = std::ssize(positions_),
                        .columns = channels_.data(),
                        .column_count = ceil_div(slice.size, blocks.channel_unit()),
                        .steps = phase.steps.data(),
                        .step_count = chunk.size * phase.taps,
                        .a_has_lanes = blocks.across_groups,
                        .start = start,
                        .bias = bias.at(group, 0).data,
                        .bias_stride = bias.layout.channel_stride,
                        .prefetch = prefetch};
        if (tiling_.by_position()) {
          std::swap(product.a, product.b);
          std::swap(product.rows, product.columns);
          std::swap(product.row_count, product.column_count);
        }
        kernels_.multiply(product);
      }
    }
  }

  void store(Tile output, Range slice) const {
    const Region whole = output_region(slice);
    if (!phases_apart()) return store_tile(kernels_, correlation_.output, whole, output);
    Region region = whole;
    for (const Phase& phase : shared_.phases) {
      for (int a = 0; a < kCoordinates; ++a) {
        region.runs[a] = {whole.runs[a].first + phase.index[a], task_.box.size[a],
                          tiling_.phases[a]};
      }
      store_tile(kernels_, correlation_.output, region, output);
      output.data = output.data + output.layout.elements;
    }
  }

  const Shared& shared_;
  const Tiling& tiling_;
  const Correlation& correlation_;
  const Kernels& kernels_;
  const Scratch scratch_;
  Lookahead lookahead_;
  std::vector<Line> channels_, positions_;
  Coordinates listed_size_{};
  Task task_;
};

void pack_weights(const Job& job, const Tile& packed, int threads) {
  const View& view = job.correlation.weights;
  for_each_weight_piece(view, job.blocking(), threads, [&](Range groups, Range channels) {
    load_tile(job.kernels, view, weight_region(view, groups, channels, {0, view.size[0]}),
              packed.from(groups.begin, channels.begin));
  });
}

Plan describe(const Job& job) {
  Tiling tiling(job);
  const DType dtype = job.kernels.dtype;
  const Index table_bytes = tiling.chunk * job.correlation.taps() * Index{sizeof(Step)};
  Plan plan{.tiles = tiling.grid.describe() + " positions, " + std::to_string(tiling.chunk) +
                     " channels in, " + std::to_string(tiling.slice) + " out",
            .thread_bytes = scratch_bytes(tiling.thread_sizes(), dtype),
            .shared_bytes = scratch_bytes(tiling.shared_sizes(), dtype) + table_bytes};
  tiling.grid.share_out(wanted_tasks(job.cycles), 1, tiling.groups, tiling.outputs);
  plan.tasks = tiling.tasks();
  return plan;
}

bool run(const Job& job, int threads) {
  Shared shared{.tiling = Tiling(job), .weights = job.correlation.weights.data};
  Tiling& tiling = shared.tiling;
  shared.phases = list_phases(tiling);
  std::optional<Scratch> packed;
  if (tiling.weights_staging == Staging::shared) {
    shared.weights =
        packed.emplace(Scratch::Kind::shared, tiling.shared_sizes(), job.kernels.dtype)[0];
    pack_weights(job, {tiling.weights, shared.weights}, threads);
  }
  tiling.grid.share_out(threads, 1, tiling.groups, tiling.outputs);
  run_tasks<Worker>(tiling.tasks(), threads, shared);
  return true;
}

}  // namespace

const Driver kDirectCorrelate = {describe, run};

}  // namespace tileconv::cpu
