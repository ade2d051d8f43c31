#include "cpu/frozen/panels.h"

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
  const Index kernel_width = problem.axes[2].kernel;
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
    axes[1] = {problem.in_channels, w.in, width_};  // It has either several of these, or of taps.
    axes[2] = {problem.axes[1].kernel, w.tap[1], kernel_width * width_};
    axes[3] = {kernel_width, w.tap[2], width_};
    strided_copy(kernels, Direction::load, address(given.w) + some.begin * channel_stride,
                 address(weights(panel)), axes);
  }
}

void Panels::multiply(Index panel, Index next_panel, const float* input, std::span<const Line> rows,
                      float* output, const Finish& finish) const {
  constexpr Index kMostSteps = 576;  // Rounding errors grow with the length of a sum.
  const Index blocks = ceil_div(rows_, kMostSteps), block = ceil_div(rows_, blocks);
  for_each_block({0, rows_}, block, [&](Range inputs) {
    const bool last = inputs.end() == rows_;
    const StepRun steps{inputs.begin, inputs.begin * width_, inputs.size};
    kernels_.multiply_panels(
        {.a = input,
         .b = weights(panel),
         .c = output,
         .rows = rows.data(),
         .row_count = std::ssize(rows),
         .columns = ceil_div(channels(panel).size, kernels_.lanes),
         .runs = &steps,
         .run_count = 1,
         .b_step = width_,
         .start = inputs.begin == 0 ? Start::zero : Start::previous,
         .finish = last ? &finish : nullptr,
         .next_b = last ? weights(next_panel) : weights(panel) + inputs.end() * width_});
  });
}

}  // namespace tileconv::cpu
