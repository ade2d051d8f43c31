// A pointwise layer on packed panels. The input is read where it lies, and a task multiplies some
// of its positions by some panels. The order of each sum depends on the input channels alone.
#include <algorithm>
#include <vector>

#include "cpu/frozen/pass.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

// In register tiles. The fewest are enough to hide the fetching of the next panel.
constexpr Index kFewestTiles = 9, kMostTiles = 17;
constexpr Index kInputBytes = 128 << 10;  // Of a task. They stay in L2.

Coordinates outputs_of(const Problem& problem) {
  return with_batch(problem.batch, problem.extents(&Axis::output));
}

struct Tasks {
  Split positions, channels;
};

class Worker {
 public:
  Worker(const Panels& panels, const FrozenPass& pass, const Tasks& tasks)
      : panels_(panels), pass_(pass), tasks_(tasks) {}

  void run(Index task) {
    const Range channels = tasks_.channels[take_digit(task, tasks_.channels.pieces())];
    const Range positions = tasks_.positions[task];
    const Index width = panels_.width(), first = channels.begin / width;
    const Index end = ceil_div(channels.end(), width);
    const Index whole_end = channels.size % kernels_.lanes == 0 ? end : end - 1;
    list_rows(positions, stride_);
    for (Index panel = first; panel < whole_end; ++panel) {
      const Index offset = positions.begin * stride_ + panel * width;
      panels_.multiply(panel, panel + 1 < end ? panel + 1 : first, input_, rows_, output_ + offset,
                       epilogue_.in_registers(panels_.bias(panel), offset));
      remainder_.apply(result_, offset, positions.size, panels_.channels(panel).size, stride_);
    }
    if (whole_end < end) run_ragged_panel(positions, whole_end, first);
  }

 private:
  void list_rows(Range positions, Index output_stride) {
    const Problem& problem = pass_.problem;
    const Coordinates size = outputs_of(problem);
    const Coordinates stride = scaled(with_batch(problem.x.batch, problem.x.space),
                                      with_batch(1, problem.extents(&Axis::stride)));
    Coordinates at{};
    Index number = positions.begin;
    for (int a = kWidth; a >= 0; --a) at[a] = take_digit(number, size[a]);
    rows_.resize(positions.size);
    for (Index row = 0; row < positions.size;) {
      const Index first = dot(at, stride);
      const Index count = std::min(positions.size - row, size[kWidth] - at[kWidth]);
      for (Index i = 0; i < count; ++i, ++row)
        rows_[row] = {first + i * stride[kWidth], row * output_stride};
      at[kWidth] += count;
      for (int a = kWidth; a > 0 && at[a] == size[a]; --a) {
        at[a] = 0;
        ++at[a - 1];
      }
    }
  }

  // Its last vector would reach into the next position, so it goes through a tile.
  void run_ragged_panel(Range positions, Index panel, Index next_panel) {
    note("ragged panel");
    const Index width = panels_.width(), channels = panels_.channels(panel).size;
    const Index offset = positions.begin * stride_ + panel * width;
    const Scratch scratch(Scratch::Kind::thread, {positions.size * width}, DType::float32);
    for (Index row = 0; row < positions.size; ++row) rows_[row].out = row * width;
    panels_.multiply(panel, next_panel, input_, rows_, reinterpret_cast<float*>(scratch[0].data),
                     {.bias = panels_.bias(panel)});
    TransferAxes axes;
    axes.fill({1, 0, 0});
    axes[0] = {positions.size, stride_, width};
    axes[1] = {channels, 1, 1};
    strided_copy(kernels_, Direction::store, result_ + offset, scratch[0], axes);
    epilogue_.apply(result_, offset, positions.size, channels, stride_);
  }

  const Panels& panels_;
  const FrozenPass& pass_;
  const Tasks& tasks_;
  const Kernels& kernels_ = panels_.kernels();
  const Epilogue epilogue_{kernels_, pass_.activation, pass_.residual};
  const Epilogue remainder_ = epilogue_.remainder();
  const Index stride_ = pass_.problem.out_channels;
  const float* const input_ = static_cast<const float*>(pass_.operands.read.x);
  float* const output_ = static_cast<float*>(pass_.operands.written.y);
  const Address result_{output_, DType::float32};
  std::vector<Line> rows_;
};

}  // namespace

bool suits_pointwise(const Kernels& kernels, const FrozenPass& pass) {
  const Problem& problem = pass.problem;
  const auto stays_inside = [](const Axis& axis) {
    return axis.pad == 0 && (axis.output - 1) * axis.stride < axis.input;
  };
  return pass.pass == Pass::forward && problem.dtype == DType::float32 && problem.groups == 1 &&
         problem.taps() == 1 && problem.in_channels > 0 && problem.x.channel == 1 &&
         2 * problem.out_channels >= kernels.lanes && volume(outputs_of(problem)) > 0 &&
         std::ranges::all_of(problem.axes, stays_inside);
}

void run_pointwise(const Panels& panels, const FrozenPass& pass, Team team) {
  note("frozen pointwise");
  const Kernels& kernels = panels.kernels();
  const Problem& problem = pass.problem;
  const Index positions = volume(outputs_of(problem));
  const Index tile_bytes = kernels.tile_rows * problem.in_channels * Index{sizeof(float)};
  const Index tiles = std::clamp(kInputBytes / tile_bytes, kFewestTiles, kMostTiles);
  // Fetching a weight takes as long as the products of a register tile.
  team = team.for_work(static_cast<double>(positions + kernels.tile_rows) *
                       static_cast<double>(problem.in_channels * panels.count() * panels.width()) /
                       static_cast<double>(kernels.lanes));
  Tasks tasks{Split(positions, 1, tiles * kernels.tile_rows),
              Split(problem.out_channels, panels.width())};
  share_out_product(team.working, tasks.positions, 1, tasks.channels,
                    [](const Split& cut) { return std::pair(cut.pieces(), cut.largest()); });
  run_tasks<Worker>(tasks.positions.pieces() * tasks.channels.pieces(), team, panels, pass, tasks);
}

}  // namespace tileconv::cpu
