// A depthwise layer on packed panels. A task takes a strip of one image's rows, for the groups of
// one panel. It fills a tile that has the padding's columns, with a copy of the input or with the
// products of an expansion, and runs the stencil on that. No sum depends on the strips.
#include <algorithm>
#include <vector>

#include "cpu/frozen/pass.h"
#include "cpu/kernels/stencil.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

// A tile and what it is filled from. The halo of an expansion is multiplied twice, so its strips
// are as tall as L2 allows.
constexpr Index kCopiedBytes = 64 << 10, kExpandedBytes = 288 << 10;
constexpr Index kLeastStripInKernels = 2;

// The last ribbon may run past the last output.
Index tile_columns(const Axis& axis) {
  return std::max(axis.pad + axis.input,
                  (axis.output + kPaddedRibbon - 2) * axis.stride + axis.kernel);
}

Index input_rows(const Axis& axis, Index outputs) {
  return std::min(axis.input, (outputs - 1) * axis.stride + axis.kernel);
}

class Worker {
 public:
  Worker(const Panels& panels, const FrozenPass& pass, const Expansion* expansion,
         const Split& strips)
      : panels_(panels), pass_(pass), expansion_(expansion), strips_(strips) {
    const Index end = (across_.pad + across_.input) * width_;
    for (Index row = 0; row < tile_rows_; ++row) {
      zero_elements(tile_ + row * row_stride_, across_.pad * width_);
      zero_elements(tile_ + row * row_stride_ + end, row_stride_ - end);
    }
    if (expansion == nullptr) return;
    const Extents& stride = expansion->pass.problem.x.space;
    lines_.resize(tile_rows_ * across_.input);
    for (Index row = 0, line = 0; row < tile_rows_; ++row) {
      for (Index column = 0; column < across_.input; ++column)
        lines_[line++] = {row * stride[1] + column * stride[2],
                          row * row_stride_ + column * width_};
    }
  }

  void run(Index task) {
    const Index panel = take_digit(task, panels_.count());
    const Range outputs = strips_[take_digit(task, strips_.pieces())];
    const Index image = task, top = outputs.begin * down_.stride - down_.pad;
    const Index first = std::clamp<Index>(top, 0, down_.input);
    const Index end =
        std::clamp(top + (outputs.size - 1) * down_.stride + down_.kernel, first, down_.input);
    const Range inputs{first, end - first};
    if (inputs.size > 0)
      expansion_ != nullptr ? expand(image, inputs, panel) : copy(image, inputs, panel);

    const Range groups = panels_.channels(panel);
    const Index stride = pass_.problem.groups;
    const Index offset =
        (image * down_.output + outputs.begin) * across_.output * stride + groups.begin;
    auto* const result = static_cast<float*>(pass_.operands.written.y);
    kernels_.stencils->padded[across_.kernel / 2 - 1][across_.stride - 1](
        {.in = reinterpret_cast<const float*>(tile_.data),
         .in_row_stride = row_stride_,
         .input_rows = inputs.size,
         .first_input_row = top - first,
         .rows_between = down_.stride,
         .weights = panels_.weights(panel),
         .kernel_rows = down_.kernel,
         .out = result + offset,
         .out_stride = stride,
         .rows = outputs.size,
         .columns = across_.output,
         .groups = groups.size,
         .finish = epilogue_.in_registers(panels_.bias(panel), offset)});
    epilogue_.remainder().apply({result, DType::float32}, offset, outputs.size * across_.output,
                                groups.size, stride);
  }

 private:
  void copy(Index image, Range rows, Index panel) const {
    const ActivationStrides& x = pass_.problem.x;
    const Range groups = panels_.channels(panel);
    TransferAxes axes;
    axes.fill({1, 0, 0});
    axes[0] = {rows.size, x.space[1], row_stride_};
    axes[1] = {across_.input, x.space[2], width_};
    axes[2] = {groups.size, x.channel, 1};
    // The stencil reads the spare lanes of a last panel too.
    if (groups.size % kernels_.lanes != 0) zero_elements(tile_, rows.size * row_stride_);
    strided_copy(kernels_, Direction::load,
                 Address(pass_.operands.read.x, DType::float32) +
                     (image * x.batch + rows.begin * x.space[1] + groups.begin * x.channel),
                 inside_, axes);
  }

  void expand(Index image, Range rows, Index panel) const {
    const auto& [panels, pass] = *expansion_;
    const Epilogue epilogue(kernels_, pass.activation, nullptr);
    const float* const input = static_cast<const float*>(pass.operands.read.x) +
                               image * pass.problem.x.batch + rows.begin * pass.problem.x.space[1];
    panels.multiply(panel, {input, std::span(lines_).first(rows.size * across_.input)},
                    reinterpret_cast<float*>(inside_.data),
                    epilogue.in_registers(panels.bias(panel), 0));
    const Epilogue remainder = epilogue.remainder();
    const Index channels = round_up(panels.channels(panel).size, kernels_.lanes);
    if (channels == width_)
      return remainder.apply(inside_, 0, rows.size, across_.input * width_, row_stride_);
    for (Index row = 0; row < rows.size; ++row)
      remainder.apply(inside_, row * row_stride_, across_.input, channels, width_);
  }

  const Panels& panels_;
  const FrozenPass& pass_;
  const Expansion* const expansion_;
  const Split& strips_;
  const Kernels& kernels_ = panels_.kernels();
  const Epilogue epilogue_{kernels_, pass_.activation, nullptr};
  const Axis &down_ = pass_.problem.axes[1], &across_ = pass_.problem.axes[2];
  const Index width_ = panels_.width();
  const Index row_stride_ = staggered(tile_columns(across_) * width_, DType::float32);
  const Index tile_rows_ = input_rows(down_, strips_.largest());
  const Scratch scratch_{Scratch::Kind::thread, {tile_rows_ * row_stride_}, DType::float32};
  const Address tile_ = scratch_[0], inside_ = tile_ + across_.pad * width_;
  std::vector<Line> lines_;  // Of an expansion: each position in its input, and in the tile.
};

}  // namespace

bool suits_depthwise(const Kernels& kernels, const FrozenPass& pass) {
  const Problem& problem = pass.problem;
  const auto& [depth, down, across] = problem.axes;
  const Index width = kernels.tile_columns * kernels.lanes;
  const Index least_tile_rows = input_rows(down, kLeastStripInKernels * down.kernel);
  return pass.pass == Pass::forward && problem.dtype == DType::float32 &&
         pass.residual == nullptr && problem.batch > 0 && problem.in_channels == 1 &&
         problem.out_channels == 1 && problem.groups >= kernels.lanes && depth == Axis{} &&
         down.dilation == 1 && across.dilation == 1 && across.pad >= 0 &&
         (across.kernel == 3 || across.kernel == 5 || across.kernel == 7) && across.stride <= 2 &&
         tile_columns(across) <= kThreadBytes / 2 / Index{sizeof(float)} / width / least_tile_rows;
}

void run_depthwise(const Panels& panels, const FrozenPass& pass, const Expansion* expansion,
                   Team team) {
  note(expansion != nullptr ? "frozen expansion" : "frozen depthwise");
  const Problem& problem = pass.problem;
  const auto& [depth, down, across] = problem.axes;
  const Index inputs = expansion != nullptr ? expansion->pass.problem.in_channels : 0;
  const Index row_bytes = tile_columns(across) * (panels.width() + inputs) * Index{sizeof(float)};
  const Index rows = (expansion != nullptr ? kExpandedBytes : kCopiedBytes) / row_bytes;
  Split strips(down.output, 1, std::max(kLeastStripInKernels * down.kernel, rows / down.stride));
  const Index planes = problem.batch * panels.count();
  team = team.for_work(static_cast<double>(planes * panels.kernels().tile_columns) *
                       static_cast<double>(down.output * across.output * problem.taps() +
                                           down.input * across.input * (inputs + kFmasOfCopy)));
  share_out(team.working, planes, {&strips});
  run_tasks<Worker>(planes * strips.pieces(), team, panels, pass, expansion, strips);
}

}  // namespace tileconv::cpu
