// Lowers the input gradient to forward passes, so that one primitive serves both.
//
// The positions of x that are equal modulo the stride form a phase. The same taps reach every
// position of a phase, which makes the phase a unit-stride correlation of y with those taps in
// reverse order: no inserted zeros, and no scatter.
#pragma once

#include "core/problem.h"

namespace tileconv {

// One phase along one axis.
struct AxisPhase {
  Axis axis;            // Of the correlation. `kernel` is 0 where no tap reaches the phase.
  Index first_tap = 0;  // The original tap behind the correlation's tap 0.
  Index tap_step = 0;   // From one such tap to the next; never positive.
};

// Phases that hold at least one position.
Index phase_count(const Axis& axis);
AxisPhase axis_phase(const Axis& axis, Index phase);

// A forward pass that reads the original y and writes one phase of the original x.
struct Phase {
  Problem problem;          // Without taps, it still writes its zeros or bias.
  Index weight_offset = 0;  // In elements, from the original w.
  Index output_offset = 0;  // In elements, from the original x.
};

Index phase_count(const Problem& problem);
Phase input_gradient_phase(const Problem& problem, Index phase);

}  // namespace tileconv
