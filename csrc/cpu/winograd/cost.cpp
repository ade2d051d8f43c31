#include <algorithm>

#include "cpu/winograd/flat_search.h"
#include "cpu/winograd/squares.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {
namespace {

constexpr Rate kFma{"winograd_fma", 1.1};
constexpr Rate kSetUp{"winograd_set_up", 4000};
// The squares that are transformed for each one of a box, where there are taps along the depth.
constexpr double kDepthHalo = 1.8;
// How many rows share one transform of the weights, in a weight gradient and otherwise.
constexpr double kRowsOfGradient = 100;
constexpr double kRowsOfCorrelation = 400;

// The vectors in a row of the points, and the cost of moving one position of each part.
struct Side {
  double vectors;
  Cost move;
};

Side side_of(const Job& job, const TensorLayout& tensor, const std::array<Index, 2>& parts,
             Index step) {
  const Index count = parts[0] * parts[1];
  if (count == 1 || 2 * tensor.channels > job.kernels.lanes) {
    return {real(count) * channel_blocks(job, tensor),
            real(count) * move_blocks(job, tensor, step)};
  }
  const double vectors = real(ceil_div(count * tensor.channels, job.kernels.lanes));
  return {vectors,
          real(tensor.groups) * (real(count * tensor.channels) * kElement + 2 * vectors * kCopy)};
}

}  // namespace

std::optional<Estimate> estimate_winograd(const Job& job) {
  const std::optional<Squares> shape = squares_of(job);
  if (!shape) return std::nullopt;
  const Correlation& correlation = job.correlation;
  const bool reduces = job.pass == Pass::weight_gradient;
  if (reduces && volume(correlation.extents()) < 2 * kEnoughTerms) return std::nullopt;
  const Index step = shape->axes[1].sheets;
  const Side input = side_of(job, correlation.input, shape->input_parts(), step);
  const Side output = side_of(job, correlation.output, shape->output_parts(), step);
  const double groups = real(job.problem.groups);
  const double squares = real(volume(shape->extents)) * real(shape->sheets());
  const double terms = real(correlation.input.channels * correlation.axes[0].taps *
                            shape->axes[0].input_parts * shape->axes[1].input_parts);
  const double side = real(shape->side);
  const double fmas =
      terms * shape->needed_share() *
      fma_slowdown(job, reduces ? terms : squares, channel_blocks(job, correlation.output));
  const Cost each_square =
      groups * output.vectors * kPoints * (fmas * kFma + (reduces ? 0 : 1) * kFinish) +
      (correlation.axes[0].taps > 1 ? kDepthHalo : 1) *
          (groups * input.vectors * kInputTransform + side * kSide * input.move) +
      groups * output.vectors * kOutputTransform + side * side * output.move;
  const Cost weights = groups * output.vectors * terms *
                       (kWeightTransform + real(shape->taps * shape->taps) * kPack);
  const double transforms =
      std::max(1.0, squares / (reduces ? kRowsOfGradient : kRowsOfCorrelation));
  // The smallest round has all points of every input channel.
  const double least_bytes = kPoints * terms * real(shape->axes[1].strands * job.element_bytes());
  return Estimate{squares * each_square + transforms * weights + kSetUp,
                  least_bytes > real(kThreadBytes) / 4};
}

}  // namespace tileconv::cpu
