#include "core/lowering.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tileconv {
namespace {

// The t in [0, modulus) with t * b = a (mod modulus), where b and the modulus are coprime. This is
// Euclid's algorithm on the congruences modulus * t = 0 and b * t = a.
Index divide_modulo(Index a, Index b, Index modulus) {
  std::pair<Index, Index> larger{modulus, 0};
  std::pair<Index, Index> smaller{b % modulus, a % modulus};
  while (smaller.first > 1) {
    const Index times = larger.first / smaller.first;
    const auto product =
        static_cast<Index>(static_cast<__int128>(times) * smaller.second % modulus);
    larger =
        std::exchange(smaller, {larger.first % smaller.first, (larger.second - product) % modulus});
  }
  return (smaller.second + modulus) % modulus;
}

}  // namespace

Index phase_count(const Axis& axis) { return std::min(axis.stride, axis.input); }

AxisPhase axis_phase(const Axis& axis, Index phase) {
  AxisPhase result;
  result.axis = {
      .input = axis.output, .output = ceil_div(axis.input - phase, axis.stride), .kernel = 0};
  // Tap t reaches the phase when the stride divides phase + pad - t * dilation.
  const Index common = std::gcd(axis.stride, axis.dilation);
  const Index period = axis.stride / common;
  if ((phase + axis.pad) % common != 0) return result;
  const Index lowest = divide_modulo((phase + axis.pad) / common, axis.dilation / common, period);
  if (lowest >= axis.kernel) return result;
  result.axis.kernel = (axis.kernel - 1 - lowest) / period + 1;
  result.first_tap = lowest + (result.axis.kernel - 1) * period;
  result.axis.pad = (result.first_tap * axis.dilation - axis.pad - phase) / axis.stride;
  if (result.axis.kernel > 1) {
    result.axis.dilation = axis.dilation / common;
    result.tap_step = -period;
  }
  return result;
}

Index phase_count(const Problem& problem) {
  Index count = 1;
  for (const Axis& axis : problem.axes) count *= phase_count(axis);
  return count;
}

Phase input_gradient_phase(const Problem& problem, Index phase) {
  Phase result{.problem = problem};
  Problem& lowered = result.problem;
  std::swap(lowered.in_channels, lowered.out_channels);
  std::swap(lowered.x, lowered.y);
  std::swap(lowered.w.in, lowered.w.out);
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = problem.axes[a];
    const Index position = phase % phase_count(axis);
    phase /= phase_count(axis);
    const AxisPhase along = axis_phase(axis, position);
    lowered.axes[a] = along.axis;
    lowered.w.tap[a] *= along.tap_step;
    // A lone position has no use for a stride, whose product might overflow.
    if (along.axis.output > 1) lowered.y.space[a] *= axis.stride;
    result.weight_offset += along.first_tap * problem.w.tap[a];
    result.output_offset += position * problem.x.space[a];
  }
  return result;
}

}  // namespace tileconv
