#include "cpu/winograd/flat_outputs.h"

#include <algorithm>
#include <cstring>

#include "cpu/driver/grid.h"
#include "cpu/driver/halo.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

constexpr Index kTileBytes = 384 << 10;
// A position's marks: whether it equals each of kNeighbours, and whether it is zero.
constexpr std::uint8_t kZeroMark = 1 << kNeighbours.size();
// An output's source: it stays as it is, or is that row of the values. Row 0 holds the bias.
constexpr Index kUnchanged = -1, kBiasRow = 0;

enum Buffer : std::uint8_t { kInput, kValues, kOutput };

// Outputs whose windows lie wholly in the padding.
void store_bias_beyond_input(const Job& job, const Views& views, const Epilogue* epilogue) {
  const Kernels& kernels = job.kernels;
  const Range groups{0, views.output.groups}, channels{0, views.output.channels};
  for (int a = 1; a < kCoordinates; ++a) {
    const PhasedAxis& along = job.correlation.axes[a - 1];
    for (Index phase = 0; phase < along.phase_count(); ++phase) {
      const Axis& axis = along.phases[phase].axis;
      const Index reach = (axis.kernel - 1) * axis.dilation;
      const Index first =
          std::clamp<Index>(ceil_div(axis.pad - reach, axis.stride), 0, axis.output);
      const Index end =
          std::clamp(ceil_div(axis.input + axis.pad, axis.stride), first, axis.output);
      for (const Range beyond : {Range{0, first}, Range{end, axis.output - end}}) {
        if (beyond.size == 0) continue;
        note("outputs beyond the input");
        Tile bias{{job.blocking(), groups.size, channels.size, {1, 1, 1, 1}, kernels.dtype}};
        const Scratch scratch(Scratch::Kind::thread, {bias.layout.elements}, kernels.dtype);
        zero_elements(bias.data = scratch[0], bias.layout.elements);
        if (views.bias.data) load_tile(kernels, views.bias, box_region(groups, channels), bias);
        bias.layout.stride = {};  // The one position stands for all.
        Region region = box_region(groups, channels, {.size = views.output.size});
        region.runs[a] = {phase + beyond.begin * along.phase_count(), beyond.size,
                          along.phase_count()};
        store_tile(kernels, views.output, region, bias);
        if (epilogue != nullptr) epilogue->apply(views.output, region);
      }
    }
  }
}

struct Tiling {
  const Job& job;
  const Correlation& correlation = job.correlation;
  const Coordinates phases = correlation.phase_counts();
  const Index oc_block = round_up(job.block_of(correlation.output.channels), job.kernels.lanes);
  // A box is staged with one more output on each side, which its own may equal.
  const Coordinates margin{0, correlation.extents()[1] > 1 ? 1 : 0, 1, 1};
  const Grid grid = choose_grid();
  const Halo halo{correlation, with_margin(grid.largest()), false};
  const TileLayout input{job.blocking(), 1, correlation.input.channels, halo.size(),
                         job.kernels.dtype};
  const Coordinates advance = scaled(input.stride, halo.advance());
  const TileLayout output{
      {.width = oc_block}, 1, oc_block, scaled(grid.largest(), phases), job.kernels.dtype};
  const TileLayout weights{job.blocking(), correlation.output.groups, correlation.output.channels,
                           correlation.weights.size, job.kernels.dtype};

  Coordinates with_margin(Coordinates size) const {
    for (int a = 0; a < kCoordinates; ++a) size[a] += 2 * margin[a];
    return size;
  }

  Grid choose_grid() const {
    const auto halo_of = [this](const Coordinates& box) {
      return Halo::size_at_most(correlation, with_margin(box), false);
    };
    const auto bytes = [this](Index channels) {
      return static_cast<double>(round_up(channels, job.kernels.lanes) * job.element_bytes());
    };
    return Grid({.extents = correlation.extents(),
                 .staged = halo_of,
                 .staged_cost = bytes(correlation.input.channels),
                 .own_cost = bytes(oc_block * volume(phases)),
                 .budget = kTileBytes,
                 .wanted_boxes = correlation.extents()[0],
                 .planar = correlation.planar()});
  }
};

class Worker {
 public:
  Worker(const Tiling& tiling, const Views& views, const FlatRows& rows, const Epilogue* epilogue,
         Address weights)
      : tiling_(tiling),
        views_(views),
        rows_(rows),
        epilogue_(epilogue),
        weights_{tiling.weights, weights} {
    for_each_position(tiling.phases, [&](const Coordinates& number) {
      Phase& phase = phases_.emplace_back(Phase{number});
      phase.taps =
          tiling.halo.tap_offsets(tiling.correlation, number, tiling.input, tiling.weights);
      for (Index channel = 0; channel < views.input.channels; ++channel) {
        const Step first{tiling.input.offset(0, channel), channel * tiling.weights.stride[0]};
        for (const Step& tap : phase.taps)
          phase.steps.push_back({first.a + tap.a, first.b + tap.b});
      }
    });
    for (Index channel = 0; channel < tiling.oc_block; channel += lanes_) {
      columns_.push_back({tiling.weights.offset(0, channel), channel});
    }
    // Boxes that are smaller than the tile leave parts of it unwritten, which are compared too.
    zero_elements(scratch_[kInput], tiling.input.elements);
  }

  void run(Index task) {
    const Index group = take_digit(task, views_.input.groups);
    const Box box = tiling_.grid[task];
    if (!stage_and_mark(group, box)) return;
    sources_.assign(volume(tiling_.grid.largest()) * volume(tiling_.phases), kUnchanged);
    Index values = 1;
    bool any = false;
    for (Phase& phase : phases_) any |= choose_sources(box.size, phase, values);
    if (!any) return;
    note("flat outputs");
    for_each_block({0, views_.output.channels}, tiling_.oc_block,
                   [&](Range outputs) { replace({group, 1}, outputs, box); });
  }

 private:
  struct Phase {
    Coordinates number;
    std::vector<Step> taps, steps;
    std::vector<Line> windows;  // That are multiplied, and the rows of their values.
  };

  // False if the search has found nothing here.
  bool stage_and_mark(Index group, const Box& box) {
    Box outputs{box.origin, tiling_.with_margin(box.size)};
    for (int a = 0; a < kCoordinates; ++a) outputs.origin[a] -= tiling_.margin[a];
    const Range channels{0, views_.input.channels};
    bool found = false;
    tiling_.halo.for_each_region({group, 1}, channels, outputs, [&](Region region) {
      auto& [n, d, h, w] = region.runs;
      d = clip(d, views_.input.size[1]);
      h = clip(h, views_.input.size[2]);
      for_each_position({n.count, d.count, h.count, 1}, [&](const Coordinates& i) {
        found |=
            rows_.marked(group, {n.first + i[0], d.first + i[1] * d.step, h.first + i[2] * h.step});
      });
    });
    if (!found) return false;
    const Tile tile{tiling_.input, scratch_[kInput]};
    tiling_.halo.for_each_region({group, 1}, channels, outputs, [&](const Region& region) {
      load_tile(kernels_, views_.input, region, tile);
    });
    const Index positions = volume(tiling_.halo.size());
    marks_.assign(positions, 0);
    const auto mark = [&](Index distance, std::uint8_t bit) {
      kernels_.mark_equal(tile.data.data, positions - distance / lanes_, distance,
                          ceil_div(channels.size, lanes_), tile.layout.channel_stride,
                          marks_.data(), bit);
    };
    mark(0, kZeroMark);
    for (int i = 0; i < neighbours_; ++i) mark(dot(kNeighbours[i], tiling_.advance), 1 << i);
    return true;
  }

  // Returns whether any output of this phase is replaced.
  bool choose_sources(const Coordinates& size, Phase& phase, Index& values) {
    // A window has the marks that all its positions have.
    window_marks_.assign(marks_.size(), UINT8_MAX);
    for (const Step& tap : phase.taps) {
      const auto of_tap = marks_.begin() + tap.a / lanes_;
      std::transform(of_tap, marks_.end(), window_marks_.begin(), window_marks_.begin(),
                     std::bit_and());
    }
    Coordinates in_marks = tiling_.advance, in_sources = tiling_.output.stride;
    for (Index& stride : in_marks) stride /= lanes_;
    for (Index& stride : in_sources) stride /= tiling_.oc_block;
    Index* const sources = sources_.data() + dot(phase.number, in_sources);
    in_sources = scaled(in_sources, tiling_.phases);
    const Index origin = dot(tiling_.margin, in_marks);
    phase.windows.clear();
    bool any = false;
    for_each_position(size, [&](const Coordinates& at) {
      const Index window = origin + dot(at, in_marks);
      const Index output = dot(at, in_sources);
      Index source = (window_marks_[window] & kZeroMark) != 0 ? kBiasRow : kUnchanged;
      bool has_equal = false;
      for (int i = 0; i < neighbours_ && source == kUnchanged; ++i) {
        const Coordinates& step = kNeighbours[i];
        const bool equals_earlier = (window_marks_[window - dot(step, in_marks)] >> i & 1) != 0;
        has_equal |= equals_earlier || (window_marks_[window] >> i & 1) != 0;
        const Index column = at[kWidth] - step[kWidth];
        if (equals_earlier && at[1] >= step[1] && at[2] >= step[2] && column >= 0 &&
            column < size[kWidth]) {
          source = sources[output - dot(step, in_sources)];
        }
      }
      if (source == kUnchanged && has_equal) {
        source = values++;
        phase.windows.push_back({window * lanes_, source * tiling_.oc_block});
      }
      sources[output] = source;
      any |= source != kUnchanged;
    });
    return any;
  }

  void replace(Range group, Range outputs, const Box& box) const {
    const Index oc_block = tiling_.oc_block;
    const Address values = scratch_[kValues];
    zero_elements(values, oc_block);
    if (views_.bias.data) {
      load_tile(kernels_, views_.bias, box_region(group, outputs),
                {{{.width = oc_block}, 1, oc_block, {1, 1, 1, 1}, kernels_.dtype}, values});
    }
    for (const Phase& phase : phases_) {
      kernels_.multiply({.a = scratch_[kInput].data,
                         .b = weights_.at(group.begin, outputs.begin).data,
                         .c = values.data,
                         .rows = phase.windows.data(),
                         .row_count = std::ssize(phase.windows),
                         .columns = columns_.data(),
                         .column_count = ceil_div(outputs.size, lanes_),
                         .steps = phase.steps.data(),
                         .step_count = std::ssize(phase.steps),
                         .start = Start::column_bias,
                         .bias = values.data,
                         .bias_stride = lanes_});
    }
    const Tile tile{tiling_.output, scratch_[kOutput]};
    const Region region = box_region(
        group, outputs, {scaled(box.origin, tiling_.phases), scaled(box.size, tiling_.phases)});
    load_tile(kernels_, views_.output, region, tile);
    const Index bytes = oc_block * tiling_.job.element_bytes();
    for (Index i = 0; i < std::ssize(sources_); ++i) {
      if (sources_[i] != kUnchanged)
        std::memcpy(tile.data.data + i * bytes, values.data + sources_[i] * bytes, bytes);
    }
    store_tile(kernels_, views_.output, region, tile);
    if (epilogue_ != nullptr) apply_epilogue_to_replaced(region);
  }

  // The other outputs have been through it already.
  void apply_epilogue_to_replaced(const Region& all) const {
    const auto [n, d, h, w] = all.runs;
    for_each_position({n.count, d.count, h.count, 1}, [&](const Coordinates& at) {
      const auto row = sources_.begin() + dot(at, tiling_.output.stride) / tiling_.oc_block;
      for (auto first = row; first < row + w.count;) {
        const auto end = std::find(first, row + w.count, kUnchanged);
        const Box run{{n.first + at[0], d.first + at[1], h.first + at[2], w.first + (first - row)},
                      {1, 1, 1, end - first}};
        if (end > first) epilogue_->apply(views_.output, box_region(all.groups, all.channels, run));
        if (end == row + w.count) break;
        first = end + 1;
      }
    });
  }

  const Tiling& tiling_;
  const Views& views_;
  const FlatRows& rows_;
  const Epilogue* const epilogue_;
  const Tile weights_;
  const Kernels& kernels_ = tiling_.job.kernels;
  const Index lanes_ = kernels_.lanes;
  const int neighbours_ = static_cast<int>(std::ssize(kNeighbours) - 1 + tiling_.margin[1]);
  const Scratch scratch_{
      Scratch::Kind::thread,
      {tiling_.input.elements, tiling_.output.elements + tiling_.oc_block, tiling_.output.elements},
      kernels_.dtype};
  std::vector<Phase> phases_;
  std::vector<Line> columns_;
  std::vector<std::uint8_t> marks_, window_marks_;
  std::vector<Index> sources_;  // For each position of the output's tile.
};

}  // namespace

// Winograd's method saves a share of the products, and mending passes over both tensors once more.
bool mending_pays(const Job& job) {
  constexpr Index kLeastProductsOfElement = 120;
  constexpr double kCyclesOfPlanning = 3e5;  // A shorter pass isn't worth a second plan.
  const Index inputs = job.correlation.input.channels, outputs = job.correlation.output.channels;
  return job.cycles < kCyclesOfPlanning ||
         inputs * job.correlation.taps() * outputs >= kLeastProductsOfElement * (inputs + outputs);
}

void make_flat_outputs_exact(const Job& job, const Views& views, const FlatRows& rows,
                             const Epilogue* epilogue, Team team) {
  store_bias_beyond_input(job, views, epilogue);
  if (!rows.any()) return;
  const Tiling tiling{job};
  const View& weights = views.weights;
  const Scratch shared(Scratch::Kind::shared, {tiling.weights.elements}, job.kernels.dtype);
  const Index blocks = ceil_div(weights.channels, job.kernels.lanes);
  for_each_task(weights.groups * blocks, team, [&](Index task) {
    const Range outputs = block_at(take_digit(task, blocks), job.kernels.lanes, weights.channels);
    load_tile(job.kernels, weights,
              weight_region(weights, {task, 1}, outputs, {0, weights.size[0]}),
              Tile{tiling.weights, shared[0]}.from(task, outputs.begin));
  });
  const Address packed = shared[0];
  run_tasks<Worker>(tiling.grid.count() * weights.groups, team, tiling, views, rows, epilogue,
                    packed);
}

}  // namespace tileconv::cpu
