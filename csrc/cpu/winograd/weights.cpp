#include "cpu/winograd/weights.h"

#include <algorithm>

#include "cpu/runtime/scratch.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

// Input channels that are staged at once: their tile stays near L1, and fills a transposition.
constexpr Index kStagedInputs = 16;

TileLayout staged_layout(const Job& job, const Squares& shape, Index outputs, Index inputs) {
  return {job.blocking(),
          1,
          outputs,
          {inputs, job.correlation.weights.size[1], shape.taps * shape.axes[0].stride(),
           shape.taps * shape.axes[1].stride()},
          job.kernels.dtype};
}

// The taps are staged in ascending order, with zeros where the parts reach beyond the kernel.
Run staged_taps(const Squares& shape, int axis) {
  const SquareAxis& along = shape.axes[axis];
  const Index count = shape.taps * along.stride();
  return {along.reversed ? along.kernel - count : 0, count};
}

}  // namespace

WinogradWeights::WinogradWeights(const Job& job, const WinogradTiles& tiles,
                                 const PointLayout& input, const PointLayout& output,
                                 Index oc_block, Index ic_block)
    : job_(job),
      shape_(tiles.shape()),
      oc_block_(oc_block),
      ic_block_(ic_block),
      oc_blocks_(ceil_div(job.correlation.output.channels, oc_block)),
      ic_blocks_(ceil_div(job.correlation.input.channels, ic_block)),
      thin_(output.thin),
      input_parts_(input.part_count()),
      output_parts_(output.part_count()),
      // A thin part is written as a whole vector, which the next part covers in part.
      row_stride_(thin_ ? output.group_stride + job.kernels.lanes : output.part_stride),
      panel_stride_(staggered(job.correlation.axes[0].taps * input_parts_ * ic_block * row_stride_,
                              job.kernels.dtype)),
      staged_(staged_layout(job, shape_, oc_block, std::min(ic_block, kStagedInputs))),
      ordered_(staged_layout(job, shape_, oc_block, ic_block)) {
  const std::array channels{ic_block, job.correlation.input.channels % ic_block};
  for (int last = 0; last < 2; ++last) {
    for (int kind = 0; kind < kPointKinds; ++kind) {
      std::vector<StepRun>& runs = steps_[last][kind];
      for (Index term = 0; term < job.correlation.axes[0].taps * input_parts_; ++term) {
        const Index part = term % input_parts_;
        if (output_parts_ == 1 && !shape_.needs_part(kind, part)) continue;
        const StepRun run{tiles.rows_to_depth_tap(term / input_parts_) * input.row_stride +
                              part * input.part_stride,
                          term * ic_block * row_stride_, channels[last]};
        const bool follows = !runs.empty() && run.a == runs.back().a + runs.back().count &&
                             run.b == runs.back().b + runs.back().count * row_stride_;
        if (!follows) runs.push_back({run.a, run.b, 0});
        runs.back().count += run.count;
      }
    }
  }
}

Region WinogradWeights::staged_region(const TensorLayout& weights, Index group, Range outputs,
                                      Range inputs) const {
  Region region = weight_region(weights, {group, 1}, outputs, inputs);
  for (int i = 0; i < 2; ++i) region.runs[i + 2] = staged_taps(shape_, i);
  return region;
}

void WinogradWeights::transform(const Tile& staged, Index outputs, Index inputs, Address block,
                                Index first_row) const {
  const Kernels& kernels = job_.kernels;
  const AxisPhase& depth = job_.correlation.axes[0].phases[0];
  const Coordinates& stride = staged.layout.stride;
  const auto step = [&](int a) {
    return (shape_.axes[a].tap_of(0, 1) - shape_.axes[a].tap_of(0, 0)) * stride[a + 2];
  };
  for (Index i = 0; i < depth.axis.kernel * shape_.parts(); ++i) {
    const Index part = i % shape_.parts();
    Coordinates corner{0, depth.first_tap + i / shape_.parts() * depth.tap_step};
    for (int a = 0; a < 2; ++a) {
      corner[a + 2] =
          shape_.axes[a].tap_of(shape_.part_along(part, a), 0) - staged_taps(shape_, a).first;
    }
    const Index row = i / output_parts_ * ic_block_ + first_row;
    const Index column = i % output_parts_ * (thin_ ? outputs : panel_stride_);
    kernels.weight_transforms[shape_.taps].expand(
        {.items = ceil_div(outputs, kernels.lanes),
         .blocks = inputs,
         .squares = {(staged.data + dot(corner, stride)).data, staged.layout.channel_stride,
                     stride[0]},
         .row_stride = step(0),
         .column_stride = step(1),
         .points = {(block + row * row_stride_ + column).data, kernels.lanes, row_stride_},
         .point_stride = panels() * panel_stride_});
  }
}

void WinogradWeights::expand(const View& weights, Index group, Range outputs, Range inputs,
                             Address staging, Address block, Index first_row) const {
  const Tile tile{staged_, staging};
  for_each_block(inputs, kStagedInputs, [&](Range some) {
    load_tile(job_.kernels, weights, staged_region(weights, group, outputs, some), tile);
    transform(tile, outputs.size, some.size, block, first_row + some.begin - inputs.begin);
  });
}

void WinogradWeights::order(const View& weights, Address ordered, Team team) const {
  for_each_task(weights.groups * oc_blocks_ * ic_blocks_, team, [&](Index task) {
    const Tile tile{ordered_, ordered + task * ordered_.elements};
    const Range inputs = block_at(take_digit(task, ic_blocks_), ic_block_, weights.size[0]);
    const Range outputs = block_at(take_digit(task, oc_blocks_), oc_block_, weights.channels);
    load_tile(job_.kernels, weights, staged_region(weights, task, outputs, inputs), tile);
  });
}

void WinogradWeights::expand_ordered(const WinogradWeights& whole, Address ordered, Index group,
                                     Range outputs, Range inputs, Address block,
                                     PrefetchQueue& queue) const {
  const Index elements = whole.ordered_.elements;
  const Index offset = whole.block_number(group, outputs.begin, inputs.begin) * elements;
  transform(Tile{whole.ordered_, ordered + offset}.from(0, outputs.begin % whole.oc_block_),
            outputs.size, inputs.size, block, 0);
  if (offset + elements < whole.ordered_elements())
    queue.add(ordered + offset + elements, elements);
}

Address WinogradWeights::packed_block(Address packed, Index group, Index output,
                                      Index input) const {
  return packed + block_number(group, output, input) * block_elements() + output % oc_block_;
}

void WinogradWeights::pack(const View& weights, Address packed, Team team) const {
  const Index cuts = ceil_div(ic_block_, kStagedInputs);
  const double squares = real(packed_elements() / (kPoints * job_.kernels.lanes));
  const auto worker = [&](const NextTask& next) {
    const Scratch scratch(Scratch::Kind::thread, {staged_.elements}, job_.kernels.dtype);
    for (Index task = next(); task >= 0; task = next()) {
      const Index row = take_digit(task, cuts) * kStagedInputs;
      const Range inputs = block_at(take_digit(task, ic_blocks_), ic_block_, weights.size[0]);
      const Range outputs = block_at(take_digit(task, oc_blocks_), oc_block_, weights.channels);
      expand(weights, task, outputs,
             {inputs.begin + row, std::min(kStagedInputs, inputs.size - row)}, scratch[0],
             packed_block(packed, task, outputs.begin, inputs.begin), row);
    }
  };
  run_workers(weights.groups * oc_blocks_ * ic_blocks_ * cuts,
              team.for_work(squares * kWeightTransform.cycles), worker);
}

}  // namespace tileconv::cpu
