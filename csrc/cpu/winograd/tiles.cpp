#include "cpu/winograd/tiles.h"

#include <algorithm>

#include "cpu/driver/cost.h"
#include "cpu/driver/ordered_sums.h"
#include "cpu/runtime/trace.h"
#include "cpu/winograd/thin_parts.h"

namespace tileconv::cpu {
namespace {

// No oc_block is wider. Narrow groups in interleaved tensors are staged together up to here.
constexpr Index kMostStagedChannels = 64;

// The positions of one part that some squares read along an axis.
Index inputs_of(const Squares& shape, Index squares, int axis) {
  return squares * shape.side + (shape.taps - 1) * shape.axes[axis].strands;
}

Grid choose_grid(const Job& job, const Squares& shape, Index squares, Index wanted_boxes) {
  const PhasedAxis& depth = job.correlation.axes[0];
  // The depth's halo is transformed too, so then part of a square's cost goes by what is staged.
  // With the halos of all axes, that is about twice the box.
  const double staged_share = depth.taps > 1 ? 1.0 / 3 : 0;
  const auto halo_of = [&](const Coordinates& box) {
    return Coordinates{box[0], AxisHalo::size_at_most(depth, box[1], false),
                       inputs_of(shape, box[2], 0), inputs_of(shape, box[3], 1)};
  };
  return Grid({.extents = shape.extents,
               .staged = halo_of,
               .staged_cost = staged_share / real(shape.side * shape.side),
               .own_cost = 1 - 2 * staged_share,
               .budget = real(squares),
               .wanted_boxes = ceil_div(wanted_boxes, shape.sheets()),
               .planar = job.correlation.planar(),
               .width_unit = shape.axes[1].strands});
}

// The positions of a region's tile that lie inside the tensor.
Box inside_of(const View& view, const Region& region) {
  Box inside;
  for (int a = 0; a < kCoordinates; ++a) {
    const Run run = clip(region.runs[a], view.size[a]);
    inside.origin[a] = run.at;
    inside.size[a] = run.count;
  }
  return inside;
}

Coordinates dense_strides(Index depth, const Coordinates& size) {
  return {depth * size[2] * size[3], size[2] * size[3], size[3], 1};
}

}  // namespace

Split groups_of_tasks(const Job& job) {
  const TensorLayout& input = job.correlation.input;
  const TensorLayout& output = job.correlation.output;
  const Index channels = round_up(std::max(input.channels, output.channels), job.kernels.lanes);
  const bool interleaved = input.channels_last() || output.channels_last();
  return {output.groups, 1, interleaved ? kMostStagedChannels / channels : 1};
}

WinogradTiles::WinogradTiles(const Job& job, const Squares& shape, Index squares,
                             Index wanted_boxes)
    : job_(job),
      shape_(shape),
      groups_(groups_of_tasks(job)),
      grid_(choose_grid(job, shape, squares, wanted_boxes)),
      largest_(grid_.largest()),
      depth_(job.correlation.axes[0], largest_[1], false),
      input_strides_(dense_strides(depth_.size(), largest_)),
      output_strides_(dense_strides(largest_[1], largest_)) {}

std::string WinogradTiles::describe(Index boxes_in_round) const {
  const auto square = [](Index side) { return std::to_string(side) + "x" + std::to_string(side); };
  return std::to_string(boxes_in_round) + " times " + grid_.describe() + " squares of F(" +
         square(shape_.side) + ", " + square(shape_.taps) + ")";
}

Index WinogradTiles::rows_to_depth_tap(Index tap) const {
  return depth_.locate(shift_of(job_.correlation.axes[0].phases[0].axis, tap)) * input_strides_[1];
}

PointLayout WinogradTiles::points_of(const std::array<Index, 2>& parts, Index rows, Index channels,
                                     Index all_channels) const {
  const Kernels& kernels = job_.kernels;
  PointLayout layout{.parts = parts, .block = channels};
  layout.thin = layout.part_count() > 1 && 2 * all_channels <= kernels.lanes;
  layout.part_stride = layout.thin ? channels : round_up(channels, kernels.lanes);
  layout.group_stride = round_up(layout.part_count() * layout.part_stride, kernels.lanes);
  layout.row_stride = groups_.largest() * layout.group_stride;
  constexpr Index kShortRowBytes = 4 * kCacheLine;  // Such rows spread over the cache as they are.
  if (layout.row_stride * job_.element_bytes() > kShortRowBytes) {
    layout.row_stride = staggered(layout.row_stride, kernels.dtype);
  }
  layout.point_stride = staggered(rows * layout.row_stride, kernels.dtype);
  return layout;
}

PointLayout WinogradTiles::input_points(Index boxes, Index ic_block) const {
  return points_of(shape_.input_parts(), boxes * input_rows(), ic_block,
                   job_.correlation.input.channels);
}

PointLayout WinogradTiles::output_points(Index boxes, Index oc_block) const {
  return points_of(shape_.output_parts(), boxes * output_rows(), oc_block,
                   job_.correlation.output.channels);
}

Index WinogradTiles::staged_elements(Index inputs, Index outputs) const {
  const auto elements = [this](Index channels, Coordinates size, std::array<Index, 2> parts) {
    // Thin parts take two tiles, which one more vector covers.
    const Index lanes = job_.kernels.lanes;
    const Index spare = parts[0] * parts[1] > 1 && channels <= lanes ? lanes : 0;
    return TileLayout(job_.blocking(), groups_.largest(),
                      std::min(channels, kMostStagedChannels) + spare,
                      scaled(size, {1, 1, parts[0], parts[1]}), job_.kernels.dtype)
        .elements;
  };
  const Coordinates input{largest_[0], depth_.size(), inputs_of(shape_, largest_[2], 0),
                          inputs_of(shape_, largest_[3], 1)};
  const Coordinates output = scaled(largest_, {1, 1, shape_.side, shape_.side});
  return std::max(elements(inputs, input, shape_.input_parts()),
                  elements(outputs, output, shape_.output_parts()));
}

// One region for each run of the depth's halo.
template <class Visit>
void WinogradTiles::for_each_input_region(const Place& place, Visit visit) const {
  const Box squares = box(place.box);
  Region region = box_region(place.groups, place.channels, squares);
  Index sheet = place.box % shape_.sheets();
  for (int i = 1; i >= 0; --i) {
    const SquareAxis& axis = shape_.axes[i];
    const Index first =
        take_digit(sheet, axis.sheets) + squares.origin[i + 2] * shape_.side * axis.sheets;
    region.runs[i + 2] = {axis.first_input + first * axis.input_parts,
                          inputs_of(shape_, squares.size[i + 2], i) * axis.input_parts,
                          axis.sheets};
  }
  depth_.for_each_run({squares.origin[1], squares.size[1]}, [&](const Run& run) {
    region.runs[1] = {run.first, run.count, run.step};
    visit(region, Coordinates{squares.size[0], run.count, squares.size[2], squares.size[3]},
          run.at);
  });
}

Region WinogradTiles::output_region(const Place& place) const {
  Region region = box_region(place.groups, place.channels, box(place.box));
  Index sheet = place.box % shape_.sheets();
  for (int i = 1; i >= 0; --i) {
    const SquareAxis& axis = shape_.axes[i];
    Run& run = region.runs[i + 2];
    const Index first = take_digit(sheet, axis.sheets) + run.first * shape_.side * axis.sheets;
    run = {axis.first_output + first * axis.output_parts,
           run.count * shape_.side * axis.output_parts, axis.sheets};
  }
  return region;
}

// Whole vectors must lie in the tensor as they would in a tile, and a square must not crowd a few
// sets of the cache.
bool WinogradTiles::usable_in_place(const View& view, const PointLayout& layout) const {
  constexpr Index kMostColumnBytes = 512;
  const Index columns = layout.parts[1] * shape_.axes[1].sheets * shape_.axes[1].strands;
  return job_.has_compute_type() && !layout.thin && view.channel_stride == 1 &&
         view.channels % job_.kernels.lanes == 0 &&
         std::abs(view.stride[kWidth]) * columns * job_.element_bytes() <= kMostColumnBytes;
}

// Thin parts are channels of the tile. Otherwise they stay among its positions.
Tile WinogradTiles::tile_of(const View& view, const Region& region, const PointLayout& layout,
                            Address staging) const {
  const auto& [n, d, h, w] = region.runs;
  if (usable_in_place(view, layout)) {
    note("squares in place");
    Tile tile = Tile{{job_.blocking(), view}, view.data}.from(
        region.groups.begin, region.channels.begin, {n.first, d.first, h.first, w.first});
    tile.layout.stride = scaled(view.stride, {n.step, d.step, h.step, w.step});
    return tile;
  }
  const std::array<Index, 2> apart = layout.thin ? layout.parts : std::array<Index, 2>{1, 1};
  return {{job_.blocking(),
           region.groups.size,
           layout.thin ? layout.group_stride : region.channels.size,
           {n.count, d.count, h.count / apart[0], w.count / apart[1]},
           job_.kernels.dtype},
          staging};
}

void WinogradTiles::move(Direction direction, const View& view, const Region& region,
                         const PointLayout& layout, const Tile& tile, Traffic traffic) const {
  if (usable_in_place(view, layout)) return;
  if (layout.thin)
    return move_thin_parts(job_.kernels, direction, view, region, layout.parts, tile);
  (direction == Direction::load ? load_tile : store_tile)(job_.kernels, view, region, tile,
                                                          traffic);
}

// Short planar rows would mostly begin and end within a cache line.
bool WinogradTiles::streams(const View& output, const PointLayout& layout) const {
  return output.channel_stride == 1 && !layout.thin && job_.has_compute_type() &&
         output.channels % job_.kernels.lanes == 0 && worth_streaming(job_.kernels, output, false);
}

// Calls transform(batch, offset) for batches that cover the squares of a tile. The offset is that
// of the batch's channels within a row of the points.
template <class Visit>
void WinogradTiles::for_each_row(const View& view, const Region& region, const Tile& tile,
                                 const Coordinates& squares, const Coordinates& strides,
                                 const Points& points, Visit transform) const {
  const PointLayout& layout = points.layout;
  const Index lanes = job_.kernels.lanes;
  const Index strands = shape_.axes[1].strands;
  const Coordinates& stride = tile.layout.stride;
  const std::array<Index, 2> apart = layout.thin ? std::array<Index, 2>{1, 1} : layout.parts;
  const Index row_stride = stride[2] * apart[0];
  const Index column_stride = stride[kWidth] * apart[1] * strands;
  Transform batch{
      .items = ceil_div(layout.thin ? layout.group_stride : region.channels.size, lanes),
      .blocks = squares[kWidth] / strands,
      .squares = {nullptr, tile.layout.channel_stride, shape_.side * column_stride},
      .row_stride = row_stride,
      .column_stride = column_stride,
      .points = {nullptr, lanes, layout.row_stride * strands},
      .point_stride = layout.point_stride,
      .bias = {nullptr, lanes, 0}};
  const Coordinates in_tile{stride[0], stride[1], shape_.side * row_stride, stride[kWidth]};
  const bool in_place = usable_in_place(view, layout);
  const Box inside = in_place ? inside_of(view, region) : Box{};
  for_each_position({squares[0], squares[1], squares[2], strands}, [&](const Coordinates& first) {
    for (Index part = 0; part < apart[0] * apart[1]; ++part) {
      const Index down = apart[0] * apart[1] > 1 ? shape_.part_along(part, 0) : 0;
      const Index across = part - down * apart[1];
      const Index corner = down * stride[2] + across * stride[kWidth];
      if (in_place) {
        const bool has_depth =
            first[1] >= inside.origin[1] && first[1] < inside.origin[1] + inside.size[1];
        const auto row_of = [&](Index position) {
          return ceil_div(position - down, apart[0]) - first[2] * shape_.side;
        };
        const auto column_of = [&](Index position) {
          return ceil_div(position - across - first[kWidth], apart[1] * strands);
        };
        batch.row_begin = row_of(inside.origin[2]);
        batch.row_end = has_depth ? row_of(inside.origin[2] + inside.size[2]) : 0;
        batch.column_begin = column_of(inside.origin[kWidth]);
        batch.column_end = column_of(inside.origin[kWidth] + inside.size[kWidth]);
        batch.advance = shape_.side;
      }
      for (Index group = 0; group < region.groups.size; ++group) {
        const Index offset = group * layout.group_stride + part * layout.part_stride;
        batch.squares.data = (tile.at(group, 0) + dot(first, in_tile) + corner).data;
        batch.points.data = points.from(dot(first, strides), offset).data.data;
        transform(batch, offset);
      }
    }
  });
}

void WinogradTiles::expand_input(const View& input, const Place& place, Address staging,
                                 const Points& points) const {
  for_each_block(place.channels, job_.block_of(input.channels), [&](Range some) {
    const auto expand = [&](Region region, const Coordinates& squares, Index depth) {
      const Tile tile = tile_of(input, region, points.layout, staging);
      move(Direction::load, input, region, points.layout, tile);
      // Each run of channels lies within one block of the points.
      for (Index done = 0; done < some.size;) {
        const Index channel = some.begin - place.channels.begin + done;
        region.channels.size =
            std::min(some.size - done, points.layout.block - channel % points.layout.block);
        for_each_row(input, region, tile.from(0, done), squares, input_strides_,
                     points.at_channel(channel).from(depth * input_strides_[1]),
                     [this](const Transform& batch, Index) { job_.kernels.expand_input(batch); });
        done += region.channels.size;
      }
    };
    for_each_input_region({place.box, place.groups, some}, expand);
  });
}

void WinogradTiles::expand_output(const View& output, const Place& place, Address staging,
                                  const Points& points, const Tile& bias) const {
  const Kernels& kernels = job_.kernels;
  const Region region = output_region(place);
  const Tile tile = tile_of(output, region, points.layout, staging);
  move(Direction::load, output, region, points.layout, tile);
  for_each_row(
      output, region, tile, box(place.box).size, output_strides_, points,
      [&](const Transform& batch, Index) { kernels.output_transforms[shape_.side].expand(batch); });
  if (!bias.data) return;
  const Box inside = inside_of(output, region);
  add_to_bias(kernels, tile.from(0, 0, inside.origin), inside.size, place.groups.size,
              place.channels.size, bias);
}

bool WinogradTiles::contract_output(const View& output, const Place& place, Address staging,
                                    const Points& points, Address bias, bool streams) const {
  const Region region = output_region(place);
  const Tile tile = tile_of(output, region, points.layout, staging);
  bool finite = true;
  const auto contract = [&](Transform& batch, Index offset) {
    batch.streams = streams && usable_in_place(output, points.layout);
    batch.start = bias ? Start::column_bias : Start::zero;
    if (bias) batch.bias.data = (bias + offset).data;
    finite &= job_.kernels.output_transforms[shape_.side].contract(batch);
  };
  for_each_row(output, region, tile, box(place.box).size, output_strides_, points, contract);
  move(Direction::store, output, region, points.layout, tile, {.streams = streams});
  return finite;
}

void WinogradTiles::prefetch_input(const View& input, const Place& place,
                                   PrefetchQueue& queue) const {
  for_each_input_region(
      place, [&](const Region& region, const Coordinates&, Index) { queue.add(input, region); });
}

void SquareLists::update(const WinogradTiles& tiles, Range boxes, const PointLayout& input,
                         const PointLayout& output) {
  const Squares& shape = tiles.shape();
  const Box inner = shape.needed_by(kind_of(0));
  const Box outer = shape.needed_by(kind_of(kPoints - 1));
  key_.clear();
  for (Index number = boxes.begin; number < boxes.end(); ++number) {
    const Box box = tiles.box(number);
    for (const Coordinates& size : {box.size, part_of(box, inner).size, part_of(box, outer).size}) {
      key_.insert(key_.end(), size.begin(), size.end());
    }
  }
  constexpr std::size_t kMostKnown = 32;
  if (known_.size() > kMostKnown) known_.clear();
  const auto [entry, is_new] = known_.try_emplace(key_);
  auto& [lists, list_of_kind] = entry->second;
  current_ = &entry->second;
  if (!is_new) return;
  for (int kind = 0; kind < kPointKinds; ++kind) {
    const Box needed = shape.needed_by(kind);
    int& same = list_of_kind[kind];
    while (shape.needed_by(same).origin != needed.origin ||
           shape.needed_by(same).size != needed.size)
      ++same;
    if (same < kind) continue;
    List& list = lists[kind];
    for (Index i = 0; i < boxes.size; ++i) {
      const Box box = tiles.box(boxes.begin + i);
      const Box part = part_of(box, needed);
      for_each_position(box.size, [&](const Coordinates& at) {
        const Line row{
            (i * tiles.input_rows() + dot(at, tiles.input_strides())) * input.row_stride,
            (i * tiles.output_rows() + dot(at, tiles.output_strides())) * output.row_stride};
        const auto within = [&](int a) {
          return at[a] >= part.origin[a] && at[a] < part.origin[a] + part.size[a];
        };
        if (!within(2) || !within(kWidth)) return list.spare.push_back(row);
        const bool follows = !list.needed.empty() &&
                             row.in == list.needed.back().in + input.row_stride &&
                             row.out == list.needed.back().out + output.row_stride;
        if (!follows) list.runs.push_back({row.in, row.out, 0});
        ++list.runs.back().count;
        list.needed.push_back(row);
      });
    }
  }
}

void zero_rows(const Kernels& kernels, PanelProduct product, const Line* rows, Index count) {
  if (count == 0) return;
  product.rows = rows;
  product.row_count = count;
  product.run_count = 0;
  kernels.multiply_panels(product);
}

}  // namespace tileconv::cpu
