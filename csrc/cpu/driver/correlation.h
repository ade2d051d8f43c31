// The forward pass and the input gradient as one primitive: each output gathers over taps and
// channels. The weight gradient reads the forward pass's correlation backwards.
#pragma once

#include <array>
#include <vector>

#include "core/lowering.h"
#include "cpu/base/vector_axis.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

// Output i of phase p lies at position p + i * (number of phases). A forward pass has one phase.
struct PhasedAxis {
  std::vector<AxisPhase> phases;
  Index taps = 0;      // Of all phases.
  Index span = 0;      // From the first input that any phase's output 0 reads to the last.
  Index residues = 1;  // How many of those inputs differ modulo the stride.

  Index phase_count() const { return static_cast<Index>(phases.size()); }
  Index length() const { return phases[0].axis.output; }  // No other phase is longer.
  Index stride() const { return phases[0].axis.stride; }
  // Neighbouring outputs, and neighbouring taps, read neighbouring inputs.
  bool dense() const {
    return taps > 1 && phase_count() == 1 && stride() == 1 && phases[0].axis.dilation == 1;
  }
};

// Where a tap of output 0 reads the input.
constexpr Index shift_of(const Axis& axis, Index tap) { return tap * axis.dilation - axis.pad; }

struct Correlation {
  TensorLayout input, weights, output, bias;
  std::array<PhasedAxis, kAxes> axes;

  Coordinates extents() const { return extents_of({}); }  // Of the longest phase.
  Coordinates extents_of(const Coordinates& phase) const {
    Coordinates size{output.size[0]};
    for (int a = 0; a < kAxes; ++a) size[a + 1] = axes[a].phases[phase[a + 1]].axis.output;
    return size;
  }
  Coordinates phase_counts() const {
    return {1, axes[0].phase_count(), axes[1].phase_count(), axes[2].phase_count()};
  }
  Index taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  bool planar() const { return !input.channels_last() || !output.channels_last(); }
  // Each output reads the input at its own position, and nothing else.
  bool pointwise() const;
};

// Both need a result that isn't empty.
Correlation forward_correlation(const Problem& problem);
Correlation input_gradient_correlation(const Problem& problem);

// The same problem with the longest rows: without its axes of one element, and with neighbouring
// axes merged where the kernel has no extent and the tensors have no gaps.
Problem simplified(const Problem& problem);

// How results and weights are blocked.
constexpr Blocking blocking_for(VectorAxis vectors, Index vector) {
  return {vectors == VectorAxis::groups, vectors == VectorAxis::positions ? 1 : vector};
}

}  // namespace tileconv::cpu
