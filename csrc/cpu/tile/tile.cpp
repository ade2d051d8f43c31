#include "cpu/tile/tile.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "cpu/runtime/trace.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

using Runs = std::array<Run, kCoordinates>;

TensorLayout activation_layout(const Problem& problem, Index channels, Index Axis::* length,
                               const ActivationStrides& strides) {
  return {.dtype = problem.dtype,
          .groups = problem.groups,
          .group_stride = problem.groups > 1 ? channels * strides.channel : 0,
          .channels = channels,
          .channel_stride = strides.channel,
          .size = with_batch(problem.batch, problem.extents(length)),
          .stride = with_batch(strides.batch, strides.space)};
}

// Zeroes some positions in the given group and channel blocks.
void zero_positions(const Kernels& kernels, const Tile& tile, Range groups, Range channels,
                    Runs runs) {
  const TileLayout& layout = tile.layout;
  Coordinates stride = layout.stride;
  if (stride[kWidth] != layout.blocking.width) {  // Weights with their input channels innermost.
    std::swap(stride[0], stride[kWidth]);
    std::swap(runs[0], runs[kWidth]);
  }
  const auto& [n, d, h, w] = runs;
  const Address first = tile.data + groups.begin * layout.group_stride +
                        channels.begin * layout.channel_stride +
                        dot({n.at, d.at, h.at, w.at}, stride);
  std::array<CopyAxis, kCopyAxes> axes = {{{groups.size, 0, layout.group_stride},
                                           {channels.size, 0, layout.channel_stride},
                                           {h.count, 0, stride[2]},
                                           {w.count * layout.blocking.width, 0, 1}}};
  for_each_position({n.count, d.count, 1, 1}, [&](const Coordinates& position) {
    kernels.zero((first + dot(position, stride)).data, axes.data());
  });
}

// The region lies inside the tensor.
void transfer(const Kernels& kernels, Direction direction, const View& view, const Region& region,
              const TileLayout& layout, Address tile, Traffic traffic) {
  Address tensor = view.data + region.groups.begin * view.group_stride +
                   region.channels.begin * view.channel_stride;
  TransferAxes axes;
  for (int a = 0; a < kCoordinates; ++a) {
    const Run& run = region.runs[a];
    if (run.count == 0) return;
    tensor = tensor + run.first * view.stride[a];
    tile = tile + run.at * layout.stride[a];
    axes[a] = {run.count, run.count > 1 ? run.step * view.stride[a] : 0, layout.stride[a]};
  }
  TransferAxis plain = {region.groups.size, view.group_stride, layout.group_stride};
  TransferAxis blocked = {region.channels.size, view.channel_stride, layout.channel_stride};
  if (layout.blocking.across_groups) std::swap(plain, blocked);
  if (plain.size == 0) return;
  const Index lanes = layout.blocking.width;
  const auto copy_blocks = [&](Index first, Index blocks, Index lanes_in_use) {
    if (blocks == 0 || lanes_in_use == 0) return;
    axes[4] = plain;
    axes[5] = {blocks, blocks > 1 ? lanes * blocked.tensor : 0, blocked.tile};
    axes[6] = {lanes_in_use, blocked.tensor, 1};
    strided_copy(kernels, direction, tensor + first * lanes * blocked.tensor,
                 tile + first * blocked.tile, axes, traffic);
  };
  copy_blocks(0, blocked.size / lanes, lanes);
  copy_blocks(blocked.size / lanes, 1, blocked.size % lanes);
}

}  // namespace

TensorLayout TensorLayout::transposed() const {
  TensorLayout result = *this;
  std::swap(result.channels, result.size[0]);
  std::swap(result.channel_stride, result.stride[0]);
  return result;
}

TensorLayout x_layout(const Problem& problem, const ActivationStrides& strides) {
  return activation_layout(problem, problem.in_channels, &Axis::input, strides);
}

TensorLayout y_layout(const Problem& problem) {
  return activation_layout(problem, problem.out_channels, &Axis::output, problem.y);
}

TensorLayout weight_layout(const Problem& problem, const WeightStrides& strides) {
  return {.dtype = problem.dtype,
          .groups = problem.groups,
          .group_stride = strides.group,
          .channels = problem.out_channels,
          .channel_stride = strides.out,
          .size = with_batch(problem.in_channels, problem.extents(&Axis::kernel)),
          .stride = with_batch(strides.in, strides.tap)};
}

TensorLayout bias_layout(const Problem& problem, Index channels) {
  return {.dtype = problem.dtype,
          .groups = problem.groups,
          .group_stride = channels,
          .channels = channels,
          .channel_stride = 1};
}

TileLayout::TileLayout(Blocking blocking, Index groups, Index channels, const Coordinates& size,
                       DType dtype, Index slack)
    : blocking(blocking), channel_stride(volume(size) * blocking.width + slack) {
  // Short planes are left dense: they can't fill a cache set, and biases must be contiguous.
  constexpr Index kShortPlaneBytes = 8 * kCacheLine;
  if (channel_stride * element_bytes(dtype) >= kShortPlaneBytes) {
    channel_stride = staggered(channel_stride, dtype);
  }
  group_stride = ceil_div(channels, blocking.channel_unit()) * channel_stride;
  elements = ceil_div(groups, blocking.group_unit()) * group_stride;
  resize(size);
}

TileLayout::TileLayout(Blocking blocking, const TensorLayout& tensor)
    : blocking(blocking),
      group_stride(tensor.group_stride * blocking.group_unit()),
      channel_stride(tensor.channel_stride * blocking.channel_unit()),
      stride(tensor.stride) {}

void TileLayout::resize(const Coordinates& size) {
  stride[kWidth] = blocking.width;
  for (int a = kWidth; a > 0; --a) stride[a - 1] = stride[a] * size[a];
}

Run clip(const Run& run, Index size) {
  if (run.first >= 0 && run.first + (run.count - 1) * run.step < size) return run;
  const Index skipped = std::clamp<Index>(ceil_div(-run.first, run.step), 0, run.count);
  const Index end = std::clamp<Index>(ceil_div(size - run.first, run.step), skipped, run.count);
  return {run.first + skipped * run.step, end - skipped, run.step, run.at + skipped};
}

Region box_region(Range groups, Range channels, const Box& box) {
  Region region{groups, channels};
  for (int a = 0; a < kCoordinates; ++a) region.runs[a] = {box.origin[a], box.size[a]};
  return region;
}

Region weight_region(const TensorLayout& weights, Range groups, Range channels,
                     Range inner_channels) {
  Region region = box_region(groups, channels, {.size = weights.size});
  region.runs[0] = {inner_channels.begin, inner_channels.size};
  return region;
}

void load_tile(const Kernels& kernels, const View& view, const Region& region, const Tile& tile,
               Traffic traffic) {
  const Blocking& blocking = tile.layout.blocking;
  Range groups{0, ceil_div(region.groups.size, blocking.group_unit())};
  Range channels{0, ceil_div(region.channels.size, blocking.channel_unit())};
  Region inside = region;
  for (int a = 0; a < kCoordinates; ++a) {
    const Run whole = inside.runs[a];
    const Run kept = clip(whole, view.size[a]);
    const Range before{whole.at, kept.at - whole.at};
    const Range after{kept.at + kept.count, whole.count - before.size - kept.count};
    for (const Range& outside : {before, after}) {
      if (outside.size == 0) continue;
      inside.runs[a] = {.count = outside.size, .at = outside.begin};
      zero_positions(kernels, tile, groups, channels, inside.runs);
    }
    if (kept.count == 0) return;
    inside.runs[a] = kept;
  }
  if ((blocking.across_groups ? region.groups : region.channels).size % blocking.width != 0) {
    Range& blocks = blocking.across_groups ? groups : channels;
    blocks = {blocks.size - 1, 1};
    zero_positions(kernels, tile, groups, channels, inside.runs);
  }
  transfer(kernels, Direction::load, view, inside, tile.layout, tile.data, traffic);
}

void store_tile(const Kernels& kernels, const View& view, const Region& region, const Tile& tile,
                Traffic traffic) {
  Region inside = region;
  for (int a = 0; a < kCoordinates; ++a) inside.runs[a] = clip(region.runs[a], view.size[a]);
  transfer(kernels, Direction::store, view, inside, tile.layout, tile.data, traffic);
}

bool worth_streaming(const Kernels& kernels, const View& result, bool in_pairs) {
  constexpr Index kStreamedBytes = 16 << 20;
  const Index bytes = element_bytes(result.dtype);
  const Index vector_bytes = kernels.lanes * bytes;
  const auto whole_lines = [&](Index stride) { return stride * bytes % kCacheLine == 0; };
  return (vector_bytes == kCacheLine || (in_pairs && 2 * vector_bytes == kCacheLine)) &&
         result.elements() * bytes >= kStreamedBytes &&
         reinterpret_cast<std::uintptr_t>(result.data.data) % kCacheLine == 0 &&
         (result.channel_stride == 1 ? std::ranges::all_of(result.stride, whole_lines)
                                     : whole_lines(result.channel_stride));
}

// Such stores are ordered by nothing weaker.
void finish_streaming() {
  note("streamed");
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void zero_elements(Address first, Index count) {
  std::memset(first.data, 0, count * element_bytes(first.dtype));
}

void zero_planes(const Tile& tile, Index groups, Index channels, Index positions) {
  const Blocking& blocking = tile.layout.blocking;
  for (Index group = 0; group < groups; group += blocking.group_unit()) {
    for (Index channel = 0; channel < channels; channel += blocking.channel_unit()) {
      zero_elements(tile.at(group, channel), positions * blocking.width);
    }
  }
}

}  // namespace tileconv::cpu
