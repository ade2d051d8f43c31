#include "cpu/winograd/points.h"

namespace tileconv::cpu {
namespace {

constexpr int kZero = 0, kInfinite = 2;

int kind_along(int kind, int axis) { return axis == 0 ? kind / 3 : kind % 3; }

bool has_last_tap(const SquareShape& shape, const AxisPhase& phase, Index part, int axis) {
  return part + (shape.taps - 1) * shape.parts[axis] < phase.axis.kernel;
}

}  // namespace

Box needed_squares(const SquareShape& shape, const Place& place, int kind) {
  Box needed{.size = shape.extents};
  for (int i = 0; i < 2; ++i) {
    const int along = kind_along(kind, i);
    if (along == kZero) needed.origin[i + 2] = shape.lead[i] * shape.strands[i];
    if (along == kInfinite && shape.overhangs[i]) needed.size[i + 2] -= shape.strands[i];
  }
  return part_of(place.box, needed);
}

bool needs_term(const WinogradTiles& tiles, const Place& place, Index term, int kind) {
  const SquareShape& shape = tiles.shape();
  const Index part = term % shape.part_count();
  const std::array parts{part / shape.parts[1], part % shape.parts[1]};
  for (int i = 0; i < 2; ++i) {
    const bool infinite = kind_along(kind, i) == kInfinite;
    if (infinite && !has_last_tap(shape, tiles.phase(place, i), parts[i], i)) return false;
  }
  return true;
}

double needed_share(const Correlation& correlation, const SquareShape& shape) {
  double share = 1;
  for (int i = 0; i < 2; ++i) {
    const Index squares = shape.extents[i + 2] / shape.strands[i];
    Index all = 0;
    Index needed = 0;
    for (const AxisPhase& phase : correlation.axes[i + 1].phases) {
      for (Index part = 0; part < shape.parts[i]; ++part) {
        all += kSide * squares;
        needed += (kSide - 1) * squares - shape.lead[i];
        if (has_last_tap(shape, phase, part, i)) needed += squares - (shape.overhangs[i] ? 1 : 0);
      }
    }
    share *= static_cast<double>(needed) / static_cast<double>(all);
  }
  return share;
}

}  // namespace tileconv::cpu
