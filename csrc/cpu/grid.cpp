#include "cpu/grid.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tileconv::cpu {
namespace {

// Starting a row of a copy costs as much as this many positions.
constexpr Index kPlanarRowCost = 32;
constexpr Index kInterleavedRowCost = 2;

double real_volume(const Coordinates& size) {
  double product = 1;
  for (const Index length : size) product *= static_cast<double>(length);
  return product;
}

double staged_per_output(const GridRequest& request, const Coordinates& size) {
  Coordinates staged = request.staged(size);
  staged[kWidth] += request.planar ? kPlanarRowCost : kInterleavedRowCost;
  return real_volume(staged) / real_volume(size);
}

}  // namespace

Grid::Grid(const GridRequest& request) {
  const auto split = [&request](int a, Index most) {
    return Split(request.extents[a], a == kWidth ? request.width_unit : 1, most);
  };
  for (int a = 0; a < kCoordinates; ++a) splits_[a] = split(a, std::numeric_limits<Index>::max());
  Coordinates size = request.extents;
  while (true) {
    const double cost = real_volume(request.staged(size)) * request.staged_cost +
                        real_volume(size) * request.own_cost;
    if (cost <= request.budget && count() >= request.wanted_boxes) return;
    // Long strides while far from the budget, then short ones, so as to end close to it.
    constexpr double kFar = 4;
    const Index quarters = cost > kFar * request.budget ? 2 : 3;
    int best = -1;
    Split best_split;
    double least = std::numeric_limits<double>::infinity();
    for (int a = 0; a < kCoordinates; ++a) {
      const Split finer = split(a, size[a] * quarters / 4);
      Coordinates smaller = size;
      smaller[a] = finer.largest();
      if (smaller[a] == size[a]) continue;
      // Rounding must not break a tie, which goes to the outer axis.
      constexpr double kClearlyLess = 0.999;
      const double staged = staged_per_output(request, smaller);
      if (staged >= least * kClearlyLess) continue;
      least = staged;
      best = a;
      best_split = finer;
    }
    if (best < 0) return;
    splits_[best] = best_split;
    size[best] = best_split.largest();
  }
}

Index Grid::count() const {
  Index boxes = 1;
  for (const Split& split : splits_) boxes *= split.pieces();
  return boxes;
}

Coordinates Grid::largest() const {
  return {splits_[0].largest(), splits_[1].largest(), splits_[2].largest(), splits_[3].largest()};
}

Box Grid::operator[](Index box) const {
  Box result;
  for (int a = kWidth; a >= 0; --a) {
    const Range range = splits_[a][take_digit(box, splits_[a].pieces())];
    result.origin[a] = range.begin;
    result.size[a] = range.size;
  }
  return result;
}

std::string Grid::describe() const {
  std::string text;
  for (const Index length : largest()) text += std::to_string(length) + 'x';
  text.pop_back();
  return text;
}

void Grid::share_out(Index threads, Index tasks, Split& groups, Split& outputs) {
  while (!keeps_busy(tasks * count() * groups.pieces() * outputs.pieces(), threads)) {
    auto* axis = std::ranges::find_if(splits_, &Split::divisible);
    const Index positions = axis == splits_.end() ? 1 : volume(largest());
    // Groups share nothing. Otherwise, a cut of either side stages the other side once more. So
    // the longer side is cut, unless one more of several boxes is all it takes.
    const auto one_more_will_do = [&] {
      const Index boxes = count() / axis->pieces() * (axis->pieces() + 1);
      return positions > 1 && count() > 1 &&
             keeps_busy(tasks * boxes * groups.pieces() * outputs.pieces(), threads);
    };
    if (groups.divisible()) {
      groups.add_piece();
    } else if (outputs.divisible() && positions <= outputs.largest() && !one_more_will_do()) {
      outputs.add_piece();
    } else if (positions > 1) {
      axis->add_piece();
    } else {
      return;
    }
  }
}

}  // namespace tileconv::cpu
