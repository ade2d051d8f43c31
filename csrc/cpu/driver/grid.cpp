#include "cpu/driver/grid.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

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

std::array<Split, kCoordinates> choose_boxes(const GridRequest& request) {
  std::array<Split, kCoordinates> splits;
  const auto split = [&request](int a, Index most) {
    return Split(request.extents[a], a == kWidth ? request.width_unit : 1, most);
  };
  for (int a = 0; a < kCoordinates; ++a) splits[a] = split(a, std::numeric_limits<Index>::max());
  Coordinates size = request.extents;
  while (true) {
    const double cost = real_volume(request.staged(size)) * request.staged_cost +
                        real_volume(size) * request.own_cost;
    Index boxes = 1;
    for (const Split& along : splits) boxes *= along.pieces();
    if (cost <= request.budget && boxes >= request.wanted_boxes) return splits;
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
    if (best < 0) return splits;
    splits[best] = best_split;
    size[best] = best_split.largest();
  }
}

}  // namespace

Grid::Grid(const GridRequest& request)
    : splits_(choose_boxes(request)), width_unit_(request.width_unit) {
  choose_cells(request.least_cell);
}

void Grid::choose_cells(Index least_cell) {
  constexpr Index kEnoughCells = 256;  // Beyond them, only images are set apart.
  Coordinates size = largest();
  images_apart_ = volume(size) >= least_cell * size[0];
  const Index images = images_apart_ ? std::exchange(size[0], 1) : 1;
  for (int a = images_apart_ ? 1 : 0; a < kCoordinates; ++a) {
    const Index unit = a == kWidth ? width_unit_ : 1;
    const Index units = ceil_div(splits_[a][splits_[a].pieces() - 1].size, unit);  // The fewest.
    const Index wanted = a == 0 ? units : ceil_div(kEnoughCells, count() * images * volume(cells_));
    cells_[a] = std::max<Index>(1, std::min({units, wanted, volume(size) / least_cell}));
    size[a] = ceil_div(size[a], cells_[a]);
  }
}

Index Grid::count() const {
  Index boxes = volume(cuts_);
  for (const Split& split : splits_) boxes *= split.pieces();
  return boxes;
}

Coordinates Grid::largest() const { return (*this)[0].size; }

Box Grid::operator[](Index box) const {
  Box result;
  for (int a = kWidth; a >= 0; --a) {
    const Index cut = cuts_[a] > 1 ? take_digit(box, cuts_[a]) : 0;
    Range range = splits_[a][take_digit(box, splits_[a].pieces())];
    if (cuts_[a] > 1) {
      const Index unit = a == kWidth ? width_unit_ : 1;
      const auto edge_of = [&](Index cell) {
        const Index units = even_piece(ceil_div(range.size, unit), cells_[a], cell).begin;
        return std::min(range.size, units * unit);
      };
      const Range cells = even_piece(cells_[a], cuts_[a], cut);
      range = {range.begin + edge_of(cells.begin), edge_of(cells.end()) - edge_of(cells.begin)};
    }
    result.origin[a] = range.begin;
    result.size[a] = range.size;
  }
  return result;
}

void Grid::divide() {
  if (can_part_images()) return splits_[0].divide();
  int a = 0;
  while (cuts_[a] == cells_[a]) ++a;
  // The fewest cuts that make the largest box smaller.
  cuts_[a] = ceil_div(cells_[a], ceil_div(cells_[a], cuts_[a]) - 1);
}

std::string Grid::describe() const {
  std::string text;
  for (const Index length : largest()) text += std::to_string(length) + 'x';
  text.pop_back();
  return text;
}

}  // namespace tileconv::cpu
