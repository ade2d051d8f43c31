// Correlates tile by tile, for any shape. A task owns a box of positions, some groups and some
// output channels. It stages a chunk of input channels, and multiplies that by slice after slice of
// weights. The order of each sum depends on the chunk alone.
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu/direct_tiles.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/zones.h"

namespace tileconv::cpu {
namespace {

// Beside kChunkSteps, the bounds that keep a chunk small.
constexpr Index kChunkPlanes = 160;  // Of a planar input: more would leave short rows.
constexpr Index kChunkChannelsOfGroups = 16;
constexpr Index kChunkStepsOfAllPhases = 16384;
// The sums that a task carries from chunk to chunk.
constexpr Index kCarriedBytes = 2 << 20;

enum Buffer : std::uint8_t { kInput, kWeights, kOutput, kBias };
enum class Staging : std::uint8_t { in_place, kept, each_time };

struct Task {
  Range outputs, groups;
  Index group_piece;
  Box box;
};

struct Tiling {
  explicit Tiling(const Job& job);
  bool carries_sums() const { return chunk < correlation.input.channels; }
  Index chunks() const { return std::max<Index>(1, ceil_div(correlation.input.channels, chunk)); }
  // The channels of the last chunk, if it is short and ends within a block. Otherwise 0.
  Index ragged_chunk() const {
    const Index rest = correlation.input.channels % chunk;
    return rest % tiles.input.blocking.channel_unit() == 0 ? 0 : rest;
  }
  Index tasks() const { return tiles.grid.count() * groups.pieces() * outputs.pieces(); }
  Task task(Index number) const {
    const Range some_outputs = outputs[take_digit(number, outputs.pieces())];
    const Index group_piece = take_digit(number, groups.pieces());
    return {some_outputs, groups[group_piece], group_piece, tiles.grid[number]};
  }
  BufferSizes thread_sizes() const;

  const Job& job;
  const Correlation& correlation;
  const Coordinates phases;
  const Index chunk, slice;
  Split groups, outputs;
  DirectTiles tiles;
  const bool output_in_place;
  TileLayout output, bias, weights;
  Staging weights_staging = Staging::each_time;

 private:
  Index output_elements() const {
    return output.elements * (job.by_position() ? volume(phases) : 1);
  }
  void lay_out_weights();
};

Index choose_chunk(const Job& job) {
  const Correlation& correlation = job.correlation;
  const Blocking blocks = input_blocking(job.lanes, job.kernels.lanes, correlation.input);
  const Index taps = std::max<Index>(1, correlation.taps());
  const Coordinates& kernel =
      correlation.weights.size;  // All of it is staged, whether used or not.
  Index most =
      std::min(kChunkSteps * volume(correlation.phase_counts()) / taps,
               kChunkStepsOfAllPhases / std::max<Index>(1, kernel[1] * kernel[2] * kernel[3]));
  if (blocks.across_groups) most = std::min(most, kChunkChannelsOfGroups);
  most = std::min(most, blocks.lanes > 1 ? kChunkSteps : kChunkPlanes);
  return std::max<Index>(1,
                         Split(correlation.input.channels, blocks.channel_unit(), most).largest());
}

Tiling::Tiling(const Job& job)
    : job(job),
      correlation(job.correlation),
      phases(correlation.phase_counts()),
      chunk(choose_chunk(job)),
      slice(job.slice_of(correlation.output.channels)),
      groups(groups_together(job)),
      outputs(correlation.output.channels, slice),
      tiles(job, {groups.largest(), chunk, slice}, 1),
      output_in_place(tiles.usable_in_place(correlation.output)),
      output(output_in_place ? TileLayout(job.blocking(), correlation.output)
                             : tiles.output_layout(slice)),
      bias(job.blocking(), groups.largest(), slice, {1, 1, 1, 1}, job.kernels.dtype) {
  if (carries_sums() && !output_in_place) {
    const Index slices = kCarriedBytes / (output_elements() * job.element_bytes());
    outputs = Split(correlation.output.channels, slice, slices * slice);
    output = tiles.output_layout(outputs.largest());
  }
  lay_out_weights();
}

void Tiling::lay_out_weights() {
  const View& view = correlation.weights;
  const DType dtype = job.kernels.dtype;
  const bool rows_are_dense = std::abs(view.stride[0]) <= correlation.taps();
  if (job.by_position() && job.has_compute_type(view) && volume(phases) == 1 && rows_are_dense) {
    weights_staging = Staging::in_place;
    weights = TileLayout(job.blocking(), view);
    return;
  }
  const auto lay_out = [&](Index group_count, Index channels, Index inner_channels) {
    Coordinates size = view.size;
    size[0] = inner_channels;
    const bool tap_by_tap = volume(phases) > 1 || tiles.input.blocking.channel_unit() > 1;
    if (!tap_by_tap) return TileLayout(job.blocking(), group_count, channels, size, dtype);
    // The steps take the channels of a tap in turn, or a phase uses few of the taps. So those
    // channels stay together, and an odd number of them spreads the taps over the cache's sets.
    TileLayout layout(job.blocking(), group_count, channels,
                      {size[1], size[2], size[3], inner_channels | 1}, dtype);
    std::ranges::rotate(layout.stride, layout.stride.begin() + kWidth);
    return layout;
  };
  weights = lay_out(view.groups, view.channels, view.size[0]);
  if (tiles.grid.count() >= kBoxesToKeepWeights &&
      weights.elements * job.element_bytes() <= kKeptWeightBytes) {
    weights_staging = Staging::kept;
  } else {
    weights = lay_out(groups.largest(), slice, chunk);
  }
}

BufferSizes Tiling::thread_sizes() const {
  return {tiles.input.elements, weights.elements, output_elements(), bias.elements};
}

// Outputs that sum over the same taps: a phase, or a zone of it.
struct Zone {
  Coordinates phase;
  Box outputs;
  Index taps;
  // A short last chunk takes the first of `steps`, unless it is ragged.
  std::vector<Step> steps, ragged_steps;
};

struct Shared {
  Tiling tiling;
  std::vector<Zone> zones;
};

// Neighbouring steps should share their cache lines. So in a tile of channel blocks, each tap takes
// the channels of a block in turn.
std::vector<Step> list_steps(const Tiling& tiling, const std::vector<Step>& taps, Index channels) {
  const TileLayout& input = tiling.tiles.input;
  std::vector<Step> steps;
  steps.reserve(channels * taps.size());
  for_each_slice({0, channels}, input.blocking.channel_unit(), [&](Range block) {
    const Index in_input = input.offset(0, block.begin);
    for (const Step& tap : taps) {
      for (Index i = 0; i < block.size; ++i) {
        const Step step{in_input + i + tap.a, (block.begin + i) * tiling.weights.stride[0] + tap.b};
        steps.push_back(tiling.job.by_position() ? Step{step.b, step.a} : step);
      }
    }
  });
  return steps;
}

Zone make_zone(const Tiling& tiling, const Coordinates& phase, const Box& outputs,
               const std::vector<Step>& taps) {
  return {phase, outputs, std::ssize(taps), list_steps(tiling, taps, tiling.chunk),
          list_steps(tiling, taps, tiling.ragged_chunk())};
}

std::vector<Zone> list_zones(const Tiling& tiling) {
  const Correlation& correlation = tiling.correlation;
  const std::vector<Box> reaches = reach_of_taps(correlation, tiling.job.lanes);
  std::vector<Zone> all;
  for_each_position(tiling.phases, [&](const Coordinates& phase) {
    const std::vector<Step> taps =
        tiling.tiles.halo.tap_offsets(correlation, phase, tiling.tiles.input, tiling.weights);
    Coordinates extents = correlation.extents();
    for (int a = 0; a < kAxes; ++a)
      extents[a + 1] = correlation.axes[a].phases[phase[a + 1]].axis.output;
    if (reaches.empty()) return all.push_back(make_zone(tiling, phase, {.size = extents}, taps));
    for (const Box& zone : zones(extents, reaches)) {
      std::vector<Step> reaching;
      for (std::size_t tap = 0; tap < taps.size(); ++tap) {
        if (volume(part_of(zone, reaches[tap]).size) > 0) reaching.push_back(taps[tap]);
      }
      all.push_back(make_zone(tiling, phase, zone, reaching));
    }
  });
  return all;
}

class Worker {
 public:
  explicit Worker(const Shared& shared)
      : shared_(shared),
        tiling_(shared.tiling),
        correlation_(tiling_.correlation),
        kernels_(tiling_.job.kernels),
        scratch_(Scratch::Kind::thread, tiling_.thread_sizes(), kernels_.dtype) {
    if (tiling_.weights_staging == Staging::kept)
      kept_.resize(tiling_.groups.pieces() * tiling_.outputs.finest_pieces() * tiling_.chunks());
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
      const Tile input =
          tiling_.tiles.stage_input(task_.groups, chunk, task_.box, scratch_[kInput]);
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
    const Range outputs = next_slice(slice, tiling_.slice, task_.outputs, next.outputs);
    if (!has_kept(next, outputs, next_chunk)) {
      lookahead_.add(correlation_.weights,
                     weight_region(correlation_.weights, next.groups, outputs, next_chunk));
    }
    if (last_slice) {
      tiling_.tiles.look_ahead_at_input(next.groups, next_chunk, next.box, lookahead_);
    }
    return lookahead_.spread_over(volume(task_.box.size) * correlation_.taps() * chunk.size *
                                  tiling_.job.lanes_for(task_.groups, slice) / kernels_.lanes);
  }

  Region output_region(Range slice) const {
    const Coordinates& phases = tiling_.phases;
    return box_region(task_.groups, slice,
                      {scaled(task_.box.origin, phases), scaled(task_.box.size, phases)});
  }

  // Where a thread notes that it has kept these weights.
  Index set_of(const Task& task, Range slice, Range chunk) const {
    const Index slices =
        task.group_piece * tiling_.outputs.finest_pieces() + slice.begin / tiling_.slice;
    return slices * tiling_.chunks() + chunk.begin / tiling_.chunk;
  }
  bool has_kept(const Task& task, Range slice, Range chunk) const {
    return tiling_.weights_staging == Staging::kept && kept_[set_of(task, slice, chunk)];
  }

  Tile stage_weights(Range slice, Range chunk) {
    const View& view = correlation_.weights;
    const Staging staging = tiling_.weights_staging;
    Tile tile{tiling_.weights, staging == Staging::in_place ? view.data : scratch_[kWeights]};
    if (staging != Staging::each_time)
      tile = tile.from(task_.groups.begin, slice.begin, {chunk.begin});
    if (staging == Staging::in_place || has_kept(task_, slice, chunk)) return tile;
    load_tile(kernels_, view, weight_region(view, task_.groups, slice, chunk), tile);
    if (staging == Staging::kept) kept_[set_of(task_, slice, chunk)] = true;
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

  bool phases_apart() const { return tiling_.job.by_position() && !tiling_.output_in_place; }

  // Lists the zone's positions in the task's box, and returns where they begin in it, if anywhere.
  std::optional<Coordinates> list_positions_of(const Zone& zone) {
    const Box part = part_of(task_.box, zone.outputs);
    if (volume(part.size) == 0) return std::nullopt;
    if (part.size != listed_size_) {
      const Coordinates& out = tiling_.output.stride;
      tiling_.tiles.list(part.size, phases_apart() ? out : scaled(out, tiling_.phases), positions_);
      listed_size_ = part.size;
    }
    return part.origin;
  }

  void multiply(const Tile& input, const Tile& weights, const Tile& output, Range slice,
                Range chunk, Prefetch* prefetch) {
    const Blocking blocks = tiling_.job.blocking();
    const bool slides = tiling_.tiles.slides();
    const bool ragged = chunk.size == tiling_.ragged_chunk();
    const Tile bias{tiling_.bias, scratch_[kBias]};
    Start start = chunk.begin == 0 ? Start::zero : Start::previous;
    if (chunk.begin == 0 && correlation_.bias.data) {
      load_tile(kernels_, correlation_.bias, box_region(task_.groups, slice), bias);
      start = tiling_.job.by_position() ? Start::row_bias : Start::column_bias;
    }
    for (Index z = 0; z < std::ssize(shared_.zones); ++z) {
      const Zone& zone = shared_.zones[z];
      if (zone.taps == 0 && start == Start::previous) continue;
      const std::optional<Coordinates> first = list_positions_of(zone);
      if (!first) continue;
      const Index input_offset = tiling_.tiles.input_offset(*first);
      const Index output_offset = phases_apart() ? z * output.layout.elements
                                                 : dot(zone.phase, output.layout.stride) +
                                                       dot(*first, output.layout.stride);
      for (Index group = 0; group < task_.groups.size; group += blocks.group_unit()) {
        Product product{.a = (input.at(group, 0) + input_offset).data,
                        .b = weights.at(group, 0).data,
                        .c = (output.at(group, 0) + output_offset).data,
                        .rows = positions_.data(),
                        .row_count = std::ssize(positions_),
                        .columns = channels_.data(),
                        .column_count = ceil_div(slice.size, blocks.channel_unit()),
                        .steps = (ragged ? zone.ragged_steps : zone.steps).data(),
                        .step_count = chunk.size * zone.taps,
                        .a_has_lanes = blocks.across_groups,
                        .row_run = slides ? listed_size_[kWidth] : 1,
                        .step_run = slides ? correlation_.axes[2].taps : 1,
                        .start = start,
                        .bias = bias.at(group, 0).data,
                        .bias_stride = bias.layout.channel_stride,
                        .prefetch = prefetch};
        if (tiling_.job.by_position()) {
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
    for (const Zone& zone : shared_.zones) {
      for (int a = 0; a < kCoordinates; ++a) {
        region.runs[a] = {whole.runs[a].first + zone.phase[a], task_.box.size[a],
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
  std::vector<bool> kept_;
  Lookahead lookahead_;
  std::vector<Line> channels_, positions_;
  Coordinates listed_size_{};
  Task task_;
};

Plan describe(const Job& job) {
  Tiling tiling(job);
  const DType dtype = job.kernels.dtype;
  const Index listed = tiling.chunk + tiling.ragged_chunk();
  const Index table_bytes = listed * job.correlation.taps() * Index{sizeof(Step)};
  Plan plan{.tiles = tiling.tiles.grid.describe() + " positions, " + std::to_string(tiling.chunk) +
                     " channels in, " + std::to_string(tiling.slice) + " out",
            .thread_bytes = scratch_bytes(tiling.thread_sizes(), dtype),
            .shared_bytes = table_bytes};
  tiling.tiles.grid.share_out(wanted_tasks(job.cycles), 1, tiling.groups, tiling.outputs);
  plan.tasks = tiling.tasks();
  return plan;
}

bool run(const Job& job, int threads) {
  Shared shared{.tiling = Tiling(job)};
  Tiling& tiling = shared.tiling;
  shared.zones = list_zones(tiling);
  tiling.tiles.grid.share_out(threads, 1, tiling.groups, tiling.outputs);
  run_tasks<Worker>(tiling.tasks(), threads, shared);
  return true;
}

}  // namespace

const Driver kDirectCorrelate = {describe, run};

}  // namespace tileconv::cpu
