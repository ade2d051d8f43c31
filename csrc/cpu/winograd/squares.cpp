#include "cpu/winograd/squares.h"

#include <algorithm>

#include "cpu/driver/cost.h"

namespace tileconv::cpu {
namespace {

// A longer stride leaves too few taps, and a wider dilation too few squares.
constexpr Index kMostStride = 2;
constexpr Index kMostDilation = 64;
// The smallest box has a square of each.
constexpr Index kMostStrands = 16;
constexpr int kZero = 0, kInfinite = 2;

int kind_along(int kind, int axis) { return axis == 0 ? kind / 3 : kind % 3; }

// Returns the number of squares in a sheet.
Index lay_out(const Axis& given, Index side, SquareAxis& axis) {
  Index outputs = given.output;
  axis.first_input = -given.pad;
  axis.input_parts = given.stride;
  if (axis.reversed) {
    // With y from j on, the parts write x from j * stride + reach - pad on.
    const Index reach = (given.kernel - given.stride) * given.dilation;
    std::swap(axis.input_parts, axis.output_parts);
    axis.first_input = floor_div(given.pad - reach, given.stride);
    axis.first_output = axis.first_input * given.stride + reach - given.pad;
    outputs = ceil_div(given.input - axis.first_output, given.stride);
  }
  outputs = ceil_div(outputs, given.dilation);
  const Index beyond = round_up(outputs, side) - outputs;
  axis.overhangs = beyond >= 1;
  axis.leads = beyond >= 2;
  if (axis.leads) {
    axis.first_input -= given.dilation * axis.input_parts;
    axis.first_output -= given.dilation * axis.output_parts;
  }
  return ceil_div(outputs, side) * axis.strands;
}

}  // namespace

std::optional<Squares> squares_of(const Job& job) {
  const Correlation& correlation = job.correlation;
  const PhasedAxis& depth = correlation.axes[0];
  if (depth.phase_count() > 1 || depth.taps == 0 || depth.taps >= kSide) return std::nullopt;
  if (correlation.input.channels == 0) return std::nullopt;
  Squares squares{.extents = correlation.extents()};
  for (int i = 0; i < 2; ++i) {
    const Axis& axis = job.problem.axes[i + 1];
    const Index taps = ceil_div(axis.kernel, axis.stride);
    if (taps < 2 || taps >= kSide || axis.stride > (axis.dilation > 1 ? 1 : kMostStride) ||
        axis.dilation > std::min({kMostDilation, axis.input, axis.output})) {
      return std::nullopt;
    }
    squares.taps = std::max(squares.taps, taps);
    const Index strands = i == 1 && axis.dilation <= kMostStrands ? axis.dilation : 1;
    squares.axes[i] = {.kernel = axis.kernel,
                       .reversed = job.pass == Pass::input_gradient,
                       .sheets = axis.dilation / strands,
                       .strands = strands};
  }
  squares.side = kSide + 1 - squares.taps;
  for (int i = 0; i < 2; ++i) {
    squares.extents[i + 2] = lay_out(job.problem.axes[i + 1], squares.side, squares.axes[i]);
  }
  return squares;
}

bool Squares::needs_part(int kind, Index part) const {
  for (int i = 0; i < 2; ++i) {
    const Index last = axes[i].tap_of(part_along(part, i), taps - 1);
    if (kind_along(kind, i) == kInfinite && (last < 0 || last >= axes[i].kernel)) return false;
  }
  return true;
}

Box Squares::needed_by(int kind) const {
  Box needed{.size = extents};
  for (int i = 0; i < 2; ++i) {
    const int along = kind_along(kind, i);
    if (along == kZero && axes[i].leads) needed.origin[i + 2] = axes[i].strands;
    if ((along == kZero && axes[i].leads) || (along == kInfinite && axes[i].overhangs)) {
      needed.size[i + 2] -= axes[i].strands;
    }
  }
  return needed;
}

double Squares::needed_share() const {
  double needed = 0;
  for (Index point = 0; point < kPoints; ++point) {
    const Coordinates size = needed_by(kind_of(point)).size;
    for (Index part = 0; part < parts(); ++part) {
      if (needs_part(kind_of(point), part)) needed += real(size[2]) * real(size[3]);
    }
  }
  return needed / (real(kPoints * parts()) * real(extents[2]) * real(extents[3]));
}

}  // namespace tileconv::cpu
