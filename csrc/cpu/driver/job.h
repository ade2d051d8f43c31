// What a driver is given: a Job to plan with, which holds no data, and Views to run on.
#pragma once

#include "cpu/driver/correlation.h"
#include "cpu/kernels/pairs.h"
#include "cpu/tile/density.h"

namespace tileconv::cpu {

// The tensors of a Correlation. A weight gradient reads `output`, and writes `weights` and `bias`.
struct Views {
  View input, weights, output, bias;
};

// Constant ones are packed once, for all runs.
enum class Weights : std::uint8_t { changing, constant };

struct Job {
  // The result must not be empty.
  Job(const Kernels& kernels, const Problem& problem, Pass pass);

  const Kernels& kernels;
  Problem problem;
  Pass pass;
  // For a weight gradient, the forward pass's. For both gradients, the input gradient's.
  Correlation correlation;
  VectorAxis vectors = VectorAxis::channels;
  double cycles = 0;  // The planner's estimate.
  Weights weights = Weights::changing;
  bool corrects = false;  // See Options.
  Densities densities;
  const UnitKernels* unit = nullptr;  // For bfloat16, where the instruction set has one.

  Views views(const Operands& operands) const;

  bool by_position() const { return vectors == VectorAxis::positions; }
  Blocking blocking() const { return blocking_for(vectors, kernels.lanes); }
  // The channels of a group that are multiplied together: whole register tiles, in equal blocks.
  Index block_of(Index channels) const {
    constexpr Index kMostChannels = 64;  // The widest register tile.
    const Index most = vectors == VectorAxis::groups ? 2 * kernels.tile_columns : kMostChannels;
    return Split(channels, blocking().channel_unit(), most).largest();
  }
  // The output channels that a product works on, spare lanes included.
  Index padded_channels(Range groups, Range channels) const {
    return round_up(groups.size, blocking().group_unit()) *
           round_up(channels.size, blocking().channel_unit());
  }
  Index element_bytes() const { return tileconv::element_bytes(kernels.dtype); }
  bool has_compute_type() const { return problem.dtype == kernels.dtype; }
};

}  // namespace tileconv::cpu
