#include "cpu/driver/halo.h"

#include <algorithm>
#include <limits>

namespace tileconv::cpu {
namespace {

// Staging every input is the cheaper copy, unless half of them go unused.
Index staging_step(const PhasedAxis& axis, bool adjacent) {
  return adjacent || 2 * axis.residues <= axis.stride() ? axis.stride() : 1;
}

}  // namespace

AxisHalo::AxisHalo(const PhasedAxis& axis, Index outputs, bool adjacent)
    : stride_(axis.stride()), step_(staging_step(axis, adjacent)), size_(outputs) {
  if (axis.taps == 0) return;
  segments_.reserve(axis.taps);
  for (const AxisPhase& phase : axis.phases) {
    for (Index tap = 0; tap < phase.axis.kernel; ++tap) {
      segments_.push_back(segment_of(shift_of(phase.axis, tap)));
    }
  }
  std::ranges::sort(segments_);
  const Index length = (outputs - 1) * advance() + 1;
  auto kept = segments_.begin();
  for (const Segment tap : segments_) {
    if (tap.residue == kept->residue && tap.first <= kept->last + length) {
      kept->last = tap.last;
    } else {
      const Index at = kept->at + length + kept->last - kept->first;
      *++kept = {tap.residue, tap.first, tap.last, at};
    }
  }
  size_ = kept->at + length + kept->last - kept->first;
  segments_.erase(kept + 1, segments_.end());
}

Index AxisHalo::size_at_most(const PhasedAxis& axis, Index outputs, bool adjacent) {
  const Index step = staging_step(axis, adjacent);
  const Index length = step == 1 ? (outputs - 1) * axis.stride() + 1 : outputs;
  const Index merged = step == 1 ? length + axis.span : axis.residues * (length + axis.span / step);
  return std::max(outputs, std::min(merged, axis.taps * length));
}

AxisHalo::Segment AxisHalo::segment_of(Index shift) const {
  const Index steps = floor_div(shift, step_);
  return {shift - steps * step_, steps, steps, 0};
}

Index AxisHalo::locate(Index shift) const {
  Segment tap = segment_of(shift);
  tap.last = std::numeric_limits<Index>::max();
  const Segment& holder = *(std::ranges::upper_bound(segments_, tap) - 1);
  return holder.at + tap.first - holder.first;
}

Halo::Halo(const Correlation& correlation, const Coordinates& outputs, bool adjacent)
    : batch_(outputs[0]) {
  for (int a = 0; a < kAxes; ++a) axes_[a] = {correlation.axes[a], outputs[a + 1], adjacent};
}

Coordinates Halo::size_at_most(const Correlation& correlation, const Coordinates& outputs,
                               bool adjacent) {
  Coordinates size = outputs;
  for (int a = 0; a < kAxes; ++a) {
    size[a + 1] = AxisHalo::size_at_most(correlation.axes[a], outputs[a + 1], adjacent);
  }
  return size;
}

bool Halo::lies_in_input(const Correlation& correlation) {
  return std::ranges::all_of(correlation.axes, [](const PhasedAxis& along) {
    const Axis& axis = along.phases[0].axis;
    return along.phase_count() == 1 && staging_step(along, false) == 1 && axis.dilation == 1 &&
           axis.pad == 0 && (axis.output - 1) * axis.stride + axis.kernel <= axis.input;
  });
}

std::vector<Step> Halo::tap_offsets(const Correlation& correlation, const Coordinates& phase,
                                    const TileLayout& input, const TileLayout& weights) const {
  const auto phase_along = [&](int a) -> const AxisPhase& {
    return correlation.axes[a].phases[phase[a + 1]];
  };
  const auto for_each_tap = [&](int a, Step from, const auto& visit) {
    const AxisPhase& along = phase_along(a);
    for (Index tap = 0; tap < along.axis.kernel; ++tap) {
      visit(Step{from.a + axes_[a].locate(shift_of(along.axis, tap)) * input.stride[a + 1],
                 from.b + (along.first_tap + tap * along.tap_step) * weights.stride[a + 1]});
    }
  };
  std::vector<Step> offsets;
  offsets.reserve(phase_along(0).axis.kernel * phase_along(1).axis.kernel *
                  phase_along(2).axis.kernel);
  for_each_tap(0, {}, [&](Step plane) {
    for_each_tap(1, plane, [&](Step row) {
      for_each_tap(2, row, [&](Step tap) { offsets.push_back(tap); });
    });
  });
  return offsets;
}

}  // namespace tileconv::cpu
