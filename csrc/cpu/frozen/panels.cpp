#include "cpu/frozen/panels.h"

#include <array>

#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {

Panels::Panels(const Kernels& kernels, const Problem& problem, const Tensors<const void*>& given)
    : kernels_(kernels),
      width_(kernels.tile_columns * kernels.lanes),
      channels_(problem.groups * problem.out_channels),
      rows_(problem.in_channels * problem.taps()),
      memory_(count() * (rows_ + 1) * width_ * sizeof(float)) {
  const WeightStrides& w = problem.w;
  const Index channel_stride = problem.groups > 1 ? w.group : w.out;
  const auto address = [](const void* data) { return Address(data, DType::float32); };
  for (Index panel = 0; panel < count(); ++panel) {
    const Range some = channels(panel);
    TransferAxes axes;
    axes.fill({1, 0, 0});
    axes[0] = {some.size, 1, 1};
    if (given.bias != nullptr) {
      strided_copy(kernels, Direction::load, address(given.bias) + some.begin, address(bias(panel)),
                   axes);
    }
    axes[0].tensor = channel_stride;
    axes[1] = {problem.in_channels, w.in, width_};
    for (int a = kAxes - 1, i = 2; a >= 0; --a, ++i)
      axes[i] = {problem.axes[a].kernel, w.tap[a], axes[i - 1].size * axes[i - 1].tile};
    strided_copy(kernels, Direction::load, address(given.w) + some.begin * channel_stride,
                 address(weights(panel)), axes);
  }
}

void Panels::multiply(Index panel, const Windows& windows, float* output, const Finish& finish,
                      Prefetch* prefetch) const {
  constexpr Index kShortRun = 64, kMostJoined = 8;
  const Index runs = std::ssize(windows.runs), length = rows_ / runs;
  const Index block = ceil_div(length, ceil_div(length, kMostSteps));
  const float* const next_panel = weights(panel + 1 < count() ? panel + 1 : 0);
  for_each_block({0, runs}, length < kShortRun ? kMostJoined : 1, [&](Range joined) {
    for_each_block({0, length}, block, [&](Range part) {
      std::array<StepRun, kMostJoined> steps;
      for (Index i = 0, run = joined.begin; i < joined.size; ++i, ++run)
        steps[i] = {windows.runs[run] + part.begin, (run * length + part.begin) * width_,
                    part.size};
      const Index done = (joined.end() - 1) * length + part.end();
      kernels_.multiply_panels(
          {.a = windows.input,
           .b = weights(panel),
           .c = output,
           .rows = windows.rows.data(),
           .row_count = std::ssize(windows.rows),
           .columns = ceil_div(channels(panel).size, kernels_.lanes),
           .runs = steps.data(),
           .run_count = joined.size,
           .b_step = width_,
           .start = steps[0].b == 0 ? Start::zero : Start::previous,
           .finish = done == rows_ ? &finish : nullptr,
           .next_b = done == rows_ ? next_panel : weights(panel) + done * width_,
           .prefetch = prefetch});
    });
  });
}

}  // namespace tileconv::cpu
