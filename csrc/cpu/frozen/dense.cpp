// A layer of one group on packed panels. The input is read where it lies, or from one padded copy,
// and a task multiplies some of its windows by some panels. The order of each sum depends on the
// kernel's shape and dilation alone.
#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/driver/cost.h"
#include "cpu/frozen/pass.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/prefetch.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

// In register tiles. The fewest are enough to hide the fetching of the next panel.
constexpr Index kFewestTiles = 9, kMostTiles = 17;
constexpr Index kInputBytes = 128 << 10;  // Of a task. They stay in L2.
constexpr Index kTaskFmas = 32 << 10;

Coordinates outputs_of(const Problem& problem) {
  return with_batch(problem.batch, problem.extents(&Axis::output));
}

// What the windows cover, with the padding.
Coordinates covered_by(const Problem& problem) {
  Coordinates size{problem.batch};
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = problem.axes[a];
    size[a + 1] = (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  }
  return size;
}

bool can_read_in_place(const Problem& problem) {
  const Coordinates covered = covered_by(problem);
  for (int a = 0; a < kAxes; ++a) {
    if (problem.axes[a].pad != 0 || covered[a + 1] > problem.axes[a].input) return false;
  }
  return problem.x.channel == 1 &&
         (problem.axes[2].kernel == 1 || problem.x.space[2] == problem.in_channels);
}

bool has_dense_form(const Kernels& kernels, const FrozenPass& pass) {
  const Problem& problem = pass.problem;
  return pass.pass == Pass::forward && problem.dtype == DType::float32 && problem.groups == 1 &&
         problem.in_channels > 0 && 2 * problem.out_channels >= kernels.lanes &&
         volume(outputs_of(problem)) > 0;
}

// Taps that are neighbours along the width make one run.
std::vector<Index> runs_of_window(const Problem& problem) {
  Coordinates taps = with_batch(1, problem.extents(&Axis::kernel));
  if (problem.axes[2].dilation == 1) taps[kWidth] = 1;
  const Coordinates stride =
      scaled(with_batch(0, problem.x.space), with_batch(0, problem.extents(&Axis::dilation)));
  std::vector<Index> runs;
  for_each_position(taps, [&](const Coordinates& tap) { runs.push_back(dot(tap, stride)); });
  return runs;
}

struct Tasks {
  Split positions, channels;
  std::vector<Index> runs;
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
    if (positions != std::exchange(listed_, positions)) {
      list_rows(positions);
      prefetch_ = prefetch_input_after(task);
    }
    for (Index panel = first; panel < whole_end; ++panel) {
      const Index offset = positions.begin * stride_ + panel * width;
      panels_.multiply(panel, {input_, rows_, tasks_.runs}, output_ + offset,
                       epilogue_.in_registers(panels_.bias(panel), offset), prefetch_);
      remainder_.apply(result_, offset, positions.size, panels_.channels(panel).size, stride_);
    }
    if (whole_end < end) run_ragged_panel(positions, whole_end);
  }

 private:
  // The rows of a register tile are too many streams for the hardware to follow.
  Prefetch* prefetch_input_after(Index piece) {
    const Problem& problem = pass_.problem;
    const Index inputs = problem.in_channels, last = rows_.back().in;
    const bool in_order = problem.taps() == 1 && last == (listed_.end() - 1) * inputs;
    if (!in_order || piece + 1 == tasks_.positions.pieces()) return nullptr;
    queue_.clear();
    queue_.add(Address(input_, DType::float32) + (last + inputs),
               tasks_.positions[piece + 1].size * inputs);
    return queue_.spread_over(listed_.size * inputs * stride_ / kernels_.lanes);
  }

  void list_rows(Range positions) {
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
        rows_[row] = {first + i * stride[kWidth], row * stride_};
      at[kWidth] += count;
      for (int a = kWidth; a > 0 && at[a] == size[a]; --a) {
        at[a] = 0;
        ++at[a - 1];
      }
    }
  }

  // Its last vector would reach into the next position, so it goes through a tile.
  void run_ragged_panel(Range positions, Index panel) {
    note("ragged panel");
    const Index width = panels_.width(), channels = panels_.channels(panel).size;
    const Index offset = positions.begin * stride_ + panel * width;
    const Scratch scratch(Scratch::Kind::thread, {positions.size * width}, DType::float32);
    for (Index row = 0; row < positions.size; ++row) rows_[row].out = row * width;
    listed_ = {};
    panels_.multiply(panel, {input_, rows_, tasks_.runs}, reinterpret_cast<float*>(scratch[0].data),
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
  PrefetchQueue queue_;
  Prefetch* prefetch_ = nullptr;
  Range listed_;
  std::vector<Line> rows_;
};

void multiply_windows(const Panels& panels, const FrozenPass& pass, Team team) {
  const Kernels& kernels = panels.kernels();
  const Problem& problem = pass.problem;
  const Index positions = volume(outputs_of(problem));
  const Index terms = problem.in_channels * problem.taps();
  const Index tile_bytes = kernels.tile_rows * terms * Index{sizeof(float)};
  const Index tiles = std::clamp(kInputBytes / tile_bytes, kFewestTiles, kMostTiles);
  // Fetching a weight takes as long as the products of a register tile.
  team = team.for_work(static_cast<double>(positions + kernels.tile_rows) *
                       static_cast<double>(terms * panels.count() * panels.width()) /
                       static_cast<double>(kernels.lanes));
  // Nothing is staged, so small tasks cost little, and they let a thread make up for a slow one.
  const Index rows = std::min(positions, tiles * kernels.tile_rows);
  const Index panel_fmas = (rows + kernels.tile_rows) * terms * kernels.tile_columns;
  Tasks tasks{Split(positions, 1, rows),
              Split(problem.out_channels, panels.width(), kTaskFmas / panel_fmas * panels.width()),
              runs_of_window(problem)};
  share_out(team.working, tasks.positions.pieces(), {&tasks.channels});
  share_out(team.working, tasks.channels.pieces(), {&tasks.positions});
  run_tasks<Worker>(tasks.positions.pieces() * tasks.channels.pieces(), team, panels, pass, tasks);
}

// Each task copies some rows of a slice.
void pad_input(const Kernels& kernels, const FrozenPass& pass, const Tile& padded, Team team) {
  const Problem& problem = pass.problem;
  const View input(x_layout(problem, problem.x), pass.operands.read.x);
  const Coordinates size = covered_by(problem);
  team = team.for_bytes(padded.layout.elements * Index{sizeof(float)});
  Split rows(size[2], 1), columns(size[kWidth], 1);
  share_out(team.working, size[0] * size[1], {size[2] > 1 ? &rows : &columns});
  for_each_task(size[0] * size[1] * rows.pieces() * columns.pieces(), team, [&](Index task) {
    Region region{{0, 1}, {0, problem.in_channels}};
    const auto take = [&](int a, Range some) {
      region.runs[a] = {some.begin - (a > 0 ? problem.axes[a - 1].pad : 0), some.size, 1,
                        some.begin};
    };
    take(kWidth, columns[take_digit(task, columns.pieces())]);
    take(2, rows[take_digit(task, rows.pieces())]);
    take(1, {take_digit(task, size[1]), 1});
    take(0, {task, 1});
    load_tile(kernels, input, region, padded);
  });
}

}  // namespace

bool suits_pointwise(const Kernels& kernels, const FrozenPass& pass) {
  return has_dense_form(kernels, pass) && pass.problem.taps() == 1 &&
         can_read_in_place(pass.problem);
}

bool may_overwrite_residual(const Kernels& kernels, const FrozenPass& pass) {
  return suits_pointwise(kernels, pass) && pass.problem.in_channels <= Panels::kMostSteps &&
         pass.problem.out_channels % kernels.lanes == 0;
}

double dense_cycles(const Kernels& kernels, const FrozenPass& pass) {
  constexpr double kMostCopiedBytes = 8 << 20;  // More would go to memory and back.
  constexpr double kNever = std::numeric_limits<double>::infinity();
  const Problem& problem = pass.problem;
  if (!has_dense_form(kernels, pass)) return kNever;
  double covered = real(problem.in_channels);
  for (const Index length : covered_by(problem)) covered *= real(length);
  if (covered * sizeof(float) > kMostCopiedBytes) return kNever;
  // Fetching a weight takes as long as the products of a register tile.
  return real(volume(outputs_of(problem)) + kernels.tile_rows) *
             real(problem.in_channels * problem.taps()) *
             real(ceil_div(problem.out_channels, kernels.lanes)) +
         (can_read_in_place(problem) ? 0 : covered / real(kernels.lanes) * kCopy.cycles);
}

void run_dense(const Panels& panels, const FrozenPass& pass, Team team) {
  const Problem& problem = pass.problem;
  note(problem.taps() == 1 ? "frozen pointwise" : "frozen dense");
  if (can_read_in_place(problem)) return multiply_windows(panels, pass, team);
  note("padded copy");
  const Index channels = problem.in_channels;
  const TileLayout layout({.width = channels}, 1, channels, covered_by(problem), DType::float32);
  const Scratch scratch(Scratch::Kind::shared, {layout.elements}, DType::float32);
  pad_input(panels.kernels(), pass, {layout, scratch[0]}, team);
  FrozenPass padded = pass;
  const auto [n, d, h, w] = layout.stride;
  padded.problem.x = {n, 1, {d, h, w}};
  padded.operands.read.x = scratch[0].data;
  multiply_windows(panels, padded, team);
}

}  // namespace tileconv::cpu
