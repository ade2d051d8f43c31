#include "cpu/winograd/sizes.h"

#include <algorithm>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/winograd/tiles.h"

namespace tileconv::cpu {
namespace {

// With shared weights, the points of a round should stay in L2.
constexpr Index kPointBytes = 384 << 10;
constexpr Index kMostRows = 96;
// Up to here, the weights are used too seldom to be worth writing out.
constexpr Index kRowsToShareInput = 100;
constexpr Index kMostSharedRows = 256;
// Fewer would be too few tasks.
constexpr Index kOutputsToShareInput = 64;
// What a task transforms for itself at once.
constexpr Index kOwnWeightBytes = 9 << 18;
// The same of weights that need no staging, for each output. They then stay in L2.
constexpr Index kOrderedTerms = 64;
// One box is the least that a thread takes, also in a team too large to keep much scratch.
constexpr Index kBoxBytes = 1 << 20;
constexpr Index kMostSquaresInBox = 64;
// Of one product. Rounding errors grow with its steps.
constexpr Index kMostInputs = 256;
constexpr Index kMostSteps = 512;

// All but the rows.
WinogradSizes choose_blocks(const Job& job, const Squares& shape) {
  const Correlation& correlation = job.correlation;
  const Index lanes = job.kernels.lanes;
  const Index inputs = correlation.input.channels, outputs = correlation.output.channels;
  const Index depth_taps = correlation.axes[0].taps;
  const Index pair_bytes = kPoints * job.element_bytes() * shape.parts() * depth_taps;
  const bool few_rows = volume(shape.extents) * shape.sheets() <= kRowsToShareInput;
  const Index weight_bytes = pair_bytes * inputs * round_up(outputs, lanes) * job.problem.groups;
  const Index given_bytes = correlation.weights.elements() * job.element_bytes();
  const Index most_shared_bytes = std::min(kSharedBytes * 15 / 16, kThreadBytes + 4 * given_bytes);
  WinogradSizes sizes{.oc_block = job.block_of(outputs),
                      .shares_input = (few_rows && outputs >= kOutputsToShareInput) ||
                                      weight_bytes >= most_shared_bytes};
  const Index input_parts = shape.axes[0].input_parts * shape.axes[1].input_parts;
  Index most_inputs = std::min(kMostInputs, kMostSteps / (depth_taps * input_parts));
  if (sizes.shares_input) {
    const bool is_constant = job.weights == Weights::constant;
    if (shape.parts() > 1 || is_constant) {
      sizes.oc_block =
          Split(outputs, lanes, std::max<Index>(32, job.kernels.tile_columns * lanes)).largest();
    }
    most_inputs =
        std::min(most_inputs, is_constant ? kOrderedTerms / (shape.parts() * depth_taps)
                                          : kOwnWeightBytes / (pair_bytes * sizes.oc_block));
  }
  sizes.ic_block = Split(inputs, lanes, most_inputs).largest();
  return sizes;
}

}  // namespace

WinogradSizes choose_sizes(const Job& job, const Squares& shape) {
  WinogradSizes sizes = choose_blocks(job, shape);
  const Correlation& correlation = job.correlation;
  const Index lanes = job.kernels.lanes;
  const Index inputs = correlation.input.channels, outputs = correlation.output.channels;
  const Index groups = groups_of_tasks(job).largest();
  const auto bytes_of_row = [&](Index channels, const std::array<Index, 2>& parts) {
    return kPoints * job.element_bytes() * groups * round_up(channels * parts[0] * parts[1], lanes);
  };
  const Index input_bytes = bytes_of_row(inputs, shape.input_parts());
  const Index output_bytes = bytes_of_row(sizes.oc_block, shape.output_parts());
  // The halo along the depth about doubles the input's rows.
  const Index depth_halo = correlation.axes[0].taps > 1 ? 2 : 1;
  const Index tasks = wanted_tasks(job.cycles);
  if (sizes.shares_input) {
    const Index rows = std::min({kMostSharedRows, kThreadBytes / 3 / output_bytes,
                                 kSharedBytes / 2 / (input_bytes * depth_halo)});
    const Index staged_bytes = bytes_of_row(job.block_of(inputs), shape.input_parts()) * depth_halo;
    // Each round has enough boxes for the threads that its outputs can't feed.
    const Index cuts = ceil_div(tasks, ceil_div(outputs, lanes));
    sizes.rows = std::max<Index>(1, rows);
    sizes.squares = std::min({kMostSquaresInBox, sizes.rows / cuts,
                              2 * kBoxBytes / std::max(staged_bytes, output_bytes)});
    sizes.wanted_boxes =
        std::max(cuts, ceil_div(tasks, 2 * ceil_div(inputs, job.block_of(inputs))));
  } else {
    const Index row_bytes = input_bytes + output_bytes;
    const Index rows =
        std::min(std::clamp(kPointBytes / row_bytes, kLeastRoundRows * depth_halo, kMostRows),
                 kThreadBytes * 3 / 8 / (input_bytes * depth_halo + output_bytes));
    sizes.rows = std::max<Index>(1, rows);
    // That halo is transformed for each box, so there a box is a whole round.
    sizes.squares =
        depth_halo > 1
            ? sizes.rows
            : std::min({sizes.rows * 3 / 2, kMostSquaresInBox, kBoxBytes / row_bytes + 1});
    sizes.wanted_boxes =
        ceil_div(tasks, job.problem.groups / groups * ceil_div(outputs, sizes.oc_block));
  }
  sizes.squares = std::max<Index>(1, sizes.squares);
  return sizes;
}

}  // namespace tileconv::cpu
