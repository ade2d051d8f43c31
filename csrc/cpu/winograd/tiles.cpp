#include "cpu/winograd/tiles.h"

#include <algorithm>

#include "cpu/runtime/scratch.h"

namespace tileconv::cpu {
namespace {

// Narrow groups in interleaved tensors are staged this many channels at a time.
constexpr Index kGroupedChannels = 64;
// Along an axis. A longer stride leaves too few taps, and a wider dilation too few squares.
constexpr Index kMostParts = 2;
constexpr Index kMostSheets = 64;
// The smallest box has a square of each.
constexpr Index kMostStrands = 16;

Index dilation_of(const PhasedAxis& axis) {
  Index dilation = 1;
  for (const AxisPhase& phase : axis.phases) {
    if (phase.axis.kernel > 1) dilation = phase.axis.dilation;
  }
  return dilation;
}

}  // namespace

std::optional<SquareShape> square_shape(const Correlation& correlation) {
  const PhasedAxis& depth = correlation.axes[0];
  if (depth.phase_count() > 1 || depth.taps == 0 || depth.taps >= kSide) return std::nullopt;
  if (correlation.input.channels == 0) return std::nullopt;
  SquareShape shape{.extents = correlation.extents()};
  for (int i = 0; i < 2; ++i) {
    const PhasedAxis& axis = correlation.axes[i + 1];
    const Index dilation = dilation_of(axis);
    const Index pieces = axis.stride() * axis.phase_count();
    if (pieces > kMostParts || (pieces > 1 && dilation > 1)) return std::nullopt;
    Index taps = 0;
    for (const AxisPhase& phase : axis.phases) {
      const bool evenly_dealt =
          phase.axis.kernel == 1 || std::abs(phase.tap_step) == axis.phase_count();
      if (phase.axis.kernel == 0 || !evenly_dealt) return std::nullopt;
      taps = std::max(taps, ceil_div(phase.axis.kernel, axis.stride()));
    }
    if (taps < 2 || taps >= kSide || dilation > std::min(kMostSheets, axis.length())) {
      return std::nullopt;
    }
    shape.taps = std::max(shape.taps, taps);
    shape.parts[i] = axis.stride();
    if (i == 1 && dilation <= kMostStrands) shape.strands[i] = dilation;
    shape.sheets[i] = dilation / shape.strands[i] * axis.phase_count();
  }
  shape.side = kSide + 1 - shape.taps;
  for (int i = 0; i < 2; ++i) {
    const Index outputs =
        ceil_div(correlation.output.size[i + 2], shape.sheets[i] * shape.strands[i]);
    shape.extents[i + 2] = ceil_div(outputs, shape.side) * shape.strands[i];
    const Index beyond = round_up(outputs, shape.side) - outputs;
    shape.overhangs[i] = beyond >= 1;
    shape.lead[i] = beyond >= 2 ? 1 : 0;
  }
  return shape;
}

Split split_groups(const Job& job) {
  const TensorLayout& input = job.correlation.input;
  const TensorLayout& output = job.correlation.output;
  const bool interleaved = input.channels_last() || output.channels_last();
  const Index channels = round_up(std::max(input.channels, output.channels), job.kernels.lanes);
  const Index most =
      interleaved && job.vectors == VectorAxis::channels ? kGroupedChannels / channels : 1;
  return {output.groups, job.blocking().group_unit(), most};
}

PointLayout::PointLayout(const TileLayout& tile, Index parts, DType dtype)
    : tile(tile), point_stride(staggered(parts * tile.elements, dtype)) {}

WinogradTiles::WinogradTiles(const Job& job, Index squares, Index wanted_boxes)
    : job_(job), shape_(*square_shape(job.correlation)), groups_(split_groups(job).largest()) {
  const PhasedAxis& depth = job.correlation.axes[0];
  const auto side = static_cast<double>(shape_.side);
  // The depth's halo is transformed too, so then part of a square's cost goes by what is staged.
  // With the halos of all axes, that is about twice the box.
  const double staged_share = depth.taps > 1 ? 1.0 / 3 : 0;
  grid_ =
      Grid({.extents = shape_.extents,
            .staged =
                [&](Coordinates box) {
                  box[1] = AxisHalo::size_at_most(depth, box[1], false);
                  return Coordinates{box[0], box[1], shape_.inputs_of(box[2], 0) / shape_.parts[0],
                                     shape_.inputs_of(box[3], 1) / shape_.parts[1]};
                },
            .staged_cost = staged_share / (side * side),
            .own_cost = 1 - 2 * staged_share,
            .budget = static_cast<double>(squares),
            .wanted_boxes = ceil_div(wanted_boxes, shape_.sheet_count()),
            .planar = job.correlation.planar(),
            .width_unit = shape_.strands[1],
            .least_cell = 2});
  largest_ = grid_.largest();
  depth_ = AxisHalo(depth, largest_[1], false);
}

std::string WinogradTiles::describe() const {
  const auto square = [](Index side) { return std::to_string(side) + "x" + std::to_string(side); };
  return grid_.describe() + " squares of F(" + square(shape_.side) + ", " + square(shape_.taps) +
         ")";
}

Place WinogradTiles::place(Range groups, Index box) const {
  Place place{groups};
  place.sheet[1] = take_digit(box, shape_.sheets[1]);
  place.sheet[0] = take_digit(box, shape_.sheets[0]);
  place.box = grid_[box];
  return place;
}

const AxisPhase& WinogradTiles::phase(const Place& place, int axis) const {
  const PhasedAxis& along = job_.correlation.axes[axis + 1];
  return along.phases[place.sheet[axis] % along.phase_count()];
}

Coordinates WinogradTiles::staged_size(Coordinates squares) const {
  squares[1] = depth_.size();
  for (int i = 0; i < 2; ++i) squares[i + 2] = shape_.inputs_of(squares[i + 2], i);
  return squares;
}

TileLayout WinogradTiles::layout_of(Index channels, const Coordinates& size, bool by_square) const {
  Blocking blocks = job_.blocking();
  if (by_square) blocks.width = round_up(job_.block_of(channels), blocks.width);
  return {blocks, groups_, channels, size, job_.kernels.dtype};
}

Index WinogradTiles::staged_elements() const {
  const Correlation& correlation = job_.correlation;
  const Index channels = std::max(job_.block_of(correlation.input.channels),
                                  job_.block_of(correlation.output.channels));
  return layout_of(channels, staged_size(largest_)).elements;
}

PointLayout WinogradTiles::input_points(Index channels, bool by_square) const {
  Coordinates size = largest_;
  size[1] = depth_.size();
  return {layout_of(channels, size, by_square), shape_.part_count(), job_.kernels.dtype};
}

PointLayout WinogradTiles::output_points(Index channels, bool by_square) const {
  return {layout_of(channels, largest_, by_square), 1, job_.kernels.dtype};
}

std::vector<Index> WinogradTiles::list_terms(const PointLayout& input, Index channels) const {
  const Axis& depth = job_.correlation.axes[0].phases[0].axis;
  std::vector<Index> terms;
  terms.reserve(channels * terms_per_channel());
  for (Index tap = 0; tap < depth.kernel; ++tap) {
    for (Index part = 0; part < shape_.part_count(); ++part) {
      terms.push_back(depth_.locate(shift_of(depth, tap)) * input.tile.stride[1] +
                      part * input.tile.elements);
    }
  }
  for (Index channel = 1; channel < channels; ++channel) {
    const Index offset = input.tile.offset(0, channel);
    for (Index i = 0; i < terms_per_channel(); ++i) terms.push_back(terms[i] + offset);
  }
  return terms;
}

Region WinogradTiles::input_region(const Place& place) const {
  const Coordinates size = staged_size(place.box.size);
  Region region = box_region(place.groups, {}, place.box);
  for (int i = 0; i < 2; ++i) {
    const Axis& axis = phase(place, i).axis;
    const Index dilation = shape_.sheets[i] / job_.correlation.axes[i + 1].phase_count();
    const Index first_output =
        place.sheet[i] % dilation + shape_.first_output_of(place.box.origin[i + 2], i) * dilation;
    region.runs[i + 2] = {first_output * axis.stride - axis.pad, size[i + 2], dilation};
  }
  return region;
}

void WinogradTiles::prefetch_input(const View& input, const Place& place, Range channels,
                                   PrefetchQueue& queue) const {
  Region region = input_region(place);
  region.channels = channels;
  depth_.for_each_run({place.box.origin[1], place.box.size[1]}, [&](const Run& run) {
    region.runs[1] = run;
    queue.add(input, region);
  });
}

void WinogradTiles::expand_input(const View& input, const Place& place, Range channels,
                                 Address staging, const PointLayout& layout, Address points) const {
  const Correlation& correlation = job_.correlation;
  const Box& box = place.box;
  const Index together = job_.block_of(correlation.input.channels);
  const Tile tile{layout_of(together, staged_size(box.size)), staging};
  Region region = input_region(place);
  const Range depths{box.origin[1], box.size[1]};
  for_each_block(channels, together, [&](Range some) {
    region.channels = some;
    const Address first = points + layout.tile.offset(0, some.begin - channels.begin);
    depth_.for_each_run(depths, [&](const Run& run) {
      region.runs[1] = run;
      load_tile(job_.kernels, input, region, tile);
      for (Index part = 0; part < shape_.part_count(); ++part) {
        const Coordinates corner{0, run.at, part / shape_.parts[1], part % shape_.parts[1]};
        for_each_row(
            {box.size[0], run.count, box.size[2], box.size[3]}, place.groups.size, some.size,
            tile.from(0, 0, corner), shape_.parts, layout,
            first + part * layout.tile.elements + run.at * layout.tile.stride[1],
            [this](const Transform& row, Index /*group*/) { job_.kernels.expand_input(row); });
      }
    });
  });
}

Tile WinogradTiles::output_tile(const Place& place, Index channels, Address staging) const {
  const Coordinates size = scaled(place.box.size, {1, 1, shape_.side, shape_.side});
  return {layout_of(channels, size), staging};
}

Region WinogradTiles::output_region(const Place& place, Range channels) const {
  Region region = box_region(place.groups, channels, place.box);
  for (int i = 0; i < 2; ++i) {
    Run& run = region.runs[i + 2];
    run = {place.sheet[i] + shape_.first_output_of(run.first, i) * shape_.sheets[i],
           run.count * shape_.side, shape_.sheets[i]};
  }
  return region;
}

}  // namespace tileconv::cpu
