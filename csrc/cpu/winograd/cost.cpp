#include <algorithm>

#include "cpu/winograd/points.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

// Its operands come from further out in the cache than a direct tile's.
constexpr Rate kFma{"winograd_fma", 1.3};
constexpr Rate kGroupsFma{"winograd_groups_fma", 1.5};
// For each square of vectors.
constexpr Rate kInputTransform{"input_transform", 320};
constexpr Rate kOutputTransform{"output_transform", 175};
constexpr Rate kWeightTransform{"weight_transform", 295};
constexpr Rate kSetUp{"winograd_set_up", 2000};
constexpr double kDepthHalo = 1.8;
constexpr double kSquaresInBox = 64;

}  // namespace

std::optional<Estimate> estimate_winograd(const Job& job) {
  const Correlation& correlation = job.correlation;
  const std::optional<SquareShape> found = square_shape(correlation);
  if (!found) return std::nullopt;
  const SquareShape& shape = *found;
  const bool reduces = job.pass == Pass::weight_gradient;
  const TensorLayout& input = correlation.input;
  const TensorLayout& output = correlation.output;
  const double squares = real(volume(shape.extents));
  const double parts = real(shape.part_count());
  const double terms = real(input.channels * correlation.axes[0].taps) * parts;
  const double outputs = group_blocks(job) * channel_blocks(job, output);
  const Cost fma = fma_slowdown(job, reduces ? terms : squares, channel_blocks(job, output)) *
                   (job.blocking().across_groups ? kGroupsFma : kFma);
  const double side = real(shape.side);
  const Index dilation = shape.sheets[1] / correlation.axes[2].phase_count();
  const double input_squares = parts * (correlation.axes[0].taps > 1 ? kDepthHalo : 1);
  const Cost each_square =
      outputs * kPoints *
          (terms * needed_share(correlation, shape) * fma + (reduces ? 0 : 1) * kFinish) +
      input_squares * (group_blocks(job) * channel_blocks(job, input) * kInputTransform +
                       side * kSide * move_blocks(job, input, dilation)) +
      outputs * kOutputTransform + side * side * move_blocks(job, output, shape.sheets[1]);
  const Cost each_box =
      outputs * terms * (kWeightTransform + real(shape.taps * shape.taps) * kPack);
  const double boxes = std::max(1.0, squares / kSquaresInBox);
  // The smallest tile has all points of every input channel.
  const double least_tile = kPoints * terms * real(shape.strands[1] * job.blocking().group_unit());
  return Estimate{real(shape.sheet_count()) * (squares * each_square + boxes * each_box) + kSetUp,
                  least_tile * real(job.element_bytes()) > real(kThreadBytes) / 4};
}

}  // namespace tileconv::cpu
