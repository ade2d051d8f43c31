#include "cpu/winograd/thin_parts.h"

#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// Each channel of each part has a plane.
void move_through_planes(const Kernels& kernels, Direction direction, const View& view,
                         const Region& region, const std::array<Index, 2>& parts, const Tile& tile,
                         const Coordinates& size) {
  note("thin parts");
  const Index channels = parts[0] * parts[1] * region.channels.size;
  const Tile planes{{{}, region.groups.size, channels, size, kernels.dtype},
                    tile.data + tile.layout.elements};
  const TileLayout& strides = planes.layout;
  const View of_planes({kernels.dtype, region.groups.size, strides.group_stride, channels,
                        strides.channel_stride, size, strides.stride},
                       planes.data.data);
  const Region whole = box_region({0, region.groups.size}, {0, channels}, {.size = size});
  const auto copy = direction == Direction::load ? load_tile : store_tile;
  if (direction == Direction::store) store_tile(kernels, of_planes, whole, tile);
  Region of_part = region;
  Index first_channel = 0;
  for_each_position({1, 1, parts[0], parts[1]}, [&](const Coordinates& part) {
    for (const int a : {2, 3}) {
      const Run& run = region.runs[a];
      of_part.runs[a] = {run.first + part[a], size[a], run.step * parts[a - 2]};
    }
    copy(kernels, view, of_part, planes.from(0, first_channel), {});
    first_channel += region.channels.size;
  });
  if (direction == Direction::load) load_tile(kernels, of_planes, whole, tile);
}

// Where the channels lie side by side, so do the parts along the width, and one vector moves them.
void move_through_rows(const Kernels& kernels, Direction direction, const View& view,
                       const Region& region, const std::array<Index, 2>& parts, const Tile& tile,
                       const Coordinates& size) {
  note("thin parts in rows");
  const Index channels = region.channels.size, run = parts[1] * channels;
  const Tile rows{
      {{.width = channels}, 1, channels, scaled(size, {1, 1, parts[0], parts[1]}), kernels.dtype},
      tile.data + tile.layout.elements};
  const Coordinates stride = scaled(rows.layout.stride, {1, 1, parts[0], parts[1]});
  TransferAxes axes;
  axes.fill({1, 0, 0});
  for (int a = 0; a < kCoordinates; ++a) axes[a] = {size[a], stride[a], tile.layout.stride[a]};
  axes[kCoordinates] = {parts[0], rows.layout.stride[2], run};
  axes[kCoordinates + 1] = {run, 1, 1};
  if (direction == Direction::load) {
    zero_elements(tile.data, tile.layout.elements);  // For the spare lanes.
    load_tile(kernels, view, region, rows);
  }
  strided_copy(kernels, direction, rows.data, tile.data, axes);
  if (direction == Direction::store) store_tile(kernels, view, region, rows);
}

}  // namespace

void move_thin_parts(const Kernels& kernels, Direction direction, const View& view,
                     const Region& region, const std::array<Index, 2>& parts, const Tile& tile) {
  const auto& [n, d, h, w] = region.runs;
  const Coordinates size{n.count, d.count, h.count / parts[0], w.count / parts[1]};
  const Index channels = region.channels.size;
  const bool in_rows = region.groups.size == 1 && view.channel_stride == 1 &&
                       view.stride[kWidth] == channels && 4 * parts[1] * channels > kernels.lanes &&
                       parts[0] * parts[1] * channels <= kernels.lanes;
  (in_rows ? move_through_rows : move_through_planes)(kernels, direction, view, region, parts, tile,
                                                      size);
}

}  // namespace tileconv::cpu
