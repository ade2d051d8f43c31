#include "cpu/depthwise/ribbons.h"

#include <algorithm>
#include <numeric>

#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

std::uint64_t low_bits(Index count) { return count == 0 ? 0 : ~std::uint64_t{0} >> (64 - count); }

// A bit for each of the positions first + i * step that lies in [0, size).
std::uint64_t inside_bits(Index size, Index first, Index count, Index step) {
  if (first >= 0 && first + (count - 1) * step < size) return low_bits(count);
  const Run inside = clip({first, count, step}, size);
  return low_bits(inside.at + inside.count) ^ low_bits(inside.at);
}

StencilOperand operand(const Tile& tile, Index offset, Index step) {
  return {(tile.data + offset).data, tile.layout.group_stride, step};
}

// Of the taps that are left. The runs are about equally long.
Index next_run(Index left, Index longest) {
  const Index even = Split(left, 1, longest).largest();
  if (even <= kLongestPlainRun) return even;
  return (even | 1) <= left ? even | 1 : even / 2;
}

Index tap_of(const AxisPhase& phase, Index tap) { return phase.first_tap + tap * phase.tap_step; }

}  // namespace

RibbonShape::RibbonShape(const Axis& axis, Index outputs, Index longest_ribbon)
    : period(axis.kernel) {
  constexpr Index kShortestRibbon = 4;  // Fewer outputs would gain less than runs of one tap lose.
  const Index divisor = std::gcd(axis.stride, axis.dilation);
  if (axis.dilation == divisor || axis.output >= kShortestRibbon * (axis.dilation / divisor)) {
    spacing = axis.dilation / divisor;
    period = std::min(axis.kernel, axis.stride / divisor);
  }
  length = Split(ceil_div(outputs, spacing), 1, longest_ribbon).largest();
}

Index vectors_in(const Job& job, Coordinates size, Index groups) {
  Index& lanes = job.by_position() ? size[kWidth] : groups;
  lanes = ceil_div(lanes, job.kernels.lanes);
  return volume(size) * groups;
}

Index fmas_of_output(const Correlation& correlation) {
  constexpr Index kLoadAndStore = 6;
  return correlation.taps() / volume(correlation.phase_counts()) + kLoadAndStore;
}

void Ribbons::list_tap_rows(const AxisPhase& deep, const AxisPhase& crossing,
                            const StencilTiles& tiles) {
  const Coordinates &in = tiles.input.layout.stride, &weights = tiles.weights.layout.stride;
  tap_rows_.clear();
  for (Index d = 0; d < deep.axis.kernel; ++d) {
    for (Index c = 0; c < crossing.axis.kernel; ++c) {
      tap_rows_.push_back(
          {.in = shift_of(deep.axis, d) * in[1] + shift_of(crossing.axis, c) * in[across_],
           .weights = tap_of(deep, d) * weights[1] + tap_of(crossing, c) * weights[across_],
           .tap_row = static_cast<std::uint8_t>(tap_rows_.size()),
           .column = static_cast<std::uint8_t>(c * crossing.axis.dilation)});
    }
  }
}

void Ribbons::list_rows(const Axis& deep, const Axis& crossing, const Box& box,
                        const Coordinates& in, const Coordinates& out) {
  const auto taps_inside = [](const Axis& axis, Index output) {
    return inside_bits(axis.input, output * axis.stride - axis.pad, axis.kernel, axis.dilation);
  };
  const bool by_position = job_.by_position();
  const Index n = box.origin[0];
  const Index end = std::min(box.origin[across_] + box.size[across_], crossing.output);
  rows_.clear();
  for (Index d = box.origin[1]; d < std::min(box.origin[1] + box.size[1], deep.output); ++d) {
    const std::uint64_t slices = taps_inside(deep, d);
    std::uint64_t first_rows = 0;  // Of each of those slices.
    for (Index tap = 0; tap < deep.kernel; ++tap)
      first_rows |= (slices >> tap & 1) << (tap * crossing.kernel);
    for (Index c = box.origin[across_]; c < end; c += by_position ? lanes_ : 1) {
      rows_.push_back(
          {.in = n * in[0] + d * deep.stride * in[1] + c * crossing.stride * in[across_],
           .out = n * out[0] + d * out[1] + c * out[across_],
           .tap_rows =
               first_rows * (by_position ? low_bits(crossing.kernel) : taps_inside(crossing, c)),
           .columns = by_position ? inside_bits(crossing.input, c - crossing.pad,
                                                std::min(lanes_, end - c) +
                                                    (crossing.kernel - 1) * crossing.dilation,
                                                1)
                                  : 0,
           .lanes = std::min(lanes_, end - c)});
    }
  }
  const Index of_image = std::ssize(rows_);
  rows_.resize(of_image * box.size[0]);
  for (Index i = of_image; i < std::ssize(rows_); ++i) {
    rows_[i] = rows_[i - of_image];
    rows_[i].in += in[0];
    rows_[i].out += out[0];
  }
}

void Ribbons::list_runs(const AxisPhase& phase, const RibbonShape& shape, Index first,
                        Index outputs, const StencilTiles& tiles) {
  const Axis& axis = phase.axis;
  runs_.clear();
  for (Index residue = 0; residue < shape.period; ++residue) {
    const Index count = ceil_div(axis.kernel - residue, shape.period);
    for (Range taps; taps.end() < count;) {
      taps = {taps.end(), next_run(count - taps.end(), job_.kernels.stencils->longest_run)};
      const Index tap = residue + taps.begin * shape.period;
      const Index position = first * axis.stride + shift_of(axis, tap);
      const std::uint64_t inside =
          inside_bits(axis.input, position, outputs + taps.size - 1, shape.spacing * axis.stride);
      for (TapRun run : tap_rows_) {
        run.in += position * tiles.input.layout.stride[along_];
        run.weights += tap_of(phase, tap) * tiles.weights.layout.stride[along_];
        run.inside = static_cast<std::uint32_t>(inside);
        run.taps = static_cast<std::uint8_t>(taps.size);
        runs_.push_back(run);
      }
    }
  }
}

// It must not depend on the box, since the order of the sums does.
bool Ribbons::may_walk(const Axis& axis) const {
  const Extents kernel = job_.problem.extents(&Axis::kernel);
  const StencilKernels& kernels = *job_.kernels.stencils;
  return kernels.longest_walk > 0 && axis.output > kernels.longest_ribbon * axis.dilation &&
         !job_.by_position() && axis.kernel == kWalkedTaps && kernel[0] == 1 &&
         !tap_rows_.empty() && std::ssize(tap_rows_) <= kWalkedTaps &&
         RibbonShape(axis, 1, 1).period == 1;
}

void Ribbons::run(void (*kernel)(const Stencil&), const Correlation& correlation, const Box& box,
                  const StencilTiles& tiles, Traffic traffic) {
  const Coordinates& in = tiles.input.layout.stride;
  const Coordinates out = scaled(tiles.output.layout.stride, correlation.phase_counts());
  const Index output_fmas = fmas_of_output(correlation);
  for_each_position(correlation.phase_counts(), [&](const Coordinates& phase) {
    const auto phase_of = [&](int a) { return correlation.axes[a - 1].phases[phase[a]]; };
    const AxisPhase along = phase_of(along_);
    const Axis& axis = along.axis;
    const Index begin = box.origin[along_], end = std::min(begin + box.size[along_], axis.output);
    if (begin >= end) return;
    list_tap_rows(phase_of(1), phase_of(across_), tiles);
    list_rows(phase_of(1).axis, phase_of(across_).axis, box, in, out);
    const Index in_output = dot(phase, tiles.output.layout.stride);
    const bool walks = may_walk(axis);
    const StencilKernels& kernels = *job_.kernels.stencils;
    const RibbonShape shape(axis, end - begin,
                            walks ? kernels.longest_walk : kernels.longest_ribbon);
    if (walks) note("stencil walks");
    const Index spacing = shape.spacing;
    // The outputs from here on read the padding after the input.
    const Index inner_end =
        std::min(end, ceil_div(axis.input - shift_of(axis, axis.kernel - 1), axis.stride));
    for (Index residue = begin; residue < std::min(begin + spacing, end); ++residue) {
      for (Index first = residue; first < end;) {
        const Index outputs = std::min(shape.length, ceil_div(end - first, spacing));
        // Ribbons that read no padding share their runs.
        const Index inner =
            first * axis.stride < axis.pad ? 0 : ceil_div(inner_end - first, spacing);
        const Index ribbons = std::max<Index>(1, inner / outputs);
        list_runs(along, shape, first, outputs, tiles);
        kernel(
            {.in = operand(tiles.input, 0, spacing * axis.stride * in[along_]),
             .weights =
                 operand(tiles.weights, 0,
                         shape.period * along.tap_step * tiles.weights.layout.stride[along_]),
             .out = operand(tiles.output, in_output + first * out[along_], spacing * out[along_]),
             .bias = operand(tiles.bias, 0, 0),
             .across_positions = job_.by_position(),
             .walks = walks,
             .groups = tiles.groups,
             .outputs = outputs,
             .ribbons = ribbons,
             .runs = runs_.data(),
             .runs_end = runs_.data() + runs_.size(),
             .rows = rows_.data(),
             .rows_end = rows_.data() + rows_.size(),
             .traffic = traffic,
             .ribbon_fmas = outputs * output_fmas,
             .moments = tiles.moments});
        first += ribbons * outputs * spacing;
      }
    }
  });
}

}  // namespace tileconv::cpu
