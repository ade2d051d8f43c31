// Which squares and terms each point of a Winograd product needs.
//
// Along an axis, point 0 serves only a square's first output, and infinity only its last output and
// the kernel's last tap. Where those lie outside the tensor or the kernel, the point is left out.
// That spares a sixth of the work on 7x7 and 14x14 maps, and as much again in a 3x3 layer with a
// stride.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/winograd/tiles.h"

namespace tileconv::cpu {

// Points that have the same needs: 0, finite or infinite along the height, and along the width.
inline constexpr int kPointKinds = 9;

constexpr int kind_of(Index point) {
  const auto along = [](Index i) { return i == 0 ? 0 : (i == kSide - 1 ? 2 : 1); };
  return 3 * along(point / kSide) + along(point % kSide);
}

// Spare results are set to zero, since the transform back reads them.
template <class Pair>
struct Selection {
  std::vector<Pair> needed, spare;
};

template <class Pair>
struct Terms : Selection<Pair> {
  Index needed_by_channel = 0;
};

inline void zero_rows(const Kernels& kernels, const Product& like, const Line* rows, Index count) {
  if (count == 0) return;
  Product product = like;
  product.rows = rows;
  product.row_count = count;
  product.step_count = 0;
  kernels.multiply(product);
}

// The squares of a place that a kind of point needs, counted from the place's origin.
Box needed_squares(const SquareShape& shape, const Place& place, int kind);

// Whether a kind of point needs a term of each channel, in the order of WinogradTiles::list_terms.
bool needs_term(const WinogradTiles& tiles, const Place& place, Index term, int kind);

// Of all products, those that are needed.
double needed_share(const Correlation& correlation, const SquareShape& shape);

// Where each square of a place lies among the input's points, and among the output's.
template <class Pair>
class SquareLists {
 public:
  const Selection<Pair>& of(Index point) const { return lists_[kind_of(point)]; }

  void update(const WinogradTiles& tiles, const Place& place, const PointLayout& input,
              const PointLayout& output) {
    const Coordinates input_stride = scaled(input.tile.stride, {1, tiles.depth_advance(), 1, 1});
    for (int kind = 0; kind < kPointKinds; ++kind) {
      const Box needed = needed_squares(tiles.shape(), place, kind);
      const std::array key{place.box.size, needed.origin, needed.size};
      if (key == keys_[kind]) continue;
      keys_[kind] = key;
      Selection<Pair>& list = lists_[kind];
      list.needed.clear();
      list.spare.clear();
      for_each_position(place.box.size, [&](const Coordinates& at) {
        const auto within = [&](int a) {
          return at[a] >= needed.origin[a] && at[a] < needed.origin[a] + needed.size[a];
        };
        const bool inside = within(2) && within(kWidth);
        (inside ? list.needed : list.spare)
            .push_back({dot(at, input_stride), dot(at, output.tile.stride)});
      });
    }
  }

 private:
  std::array<Selection<Pair>, kPointKinds> lists_;
  std::array<std::array<Coordinates, 3>, kPointKinds> keys_{};
};

// For each kind of point, the terms of some channels, channel by channel: where each lies among the
// input's points, and among the weights', which hold `terms_at_once` that are `term_stride` apart.
template <class Pair>
std::array<Terms<Pair>, kPointKinds> select_terms(const WinogradTiles& tiles, const Place& place,
                                                  const std::vector<Index>& terms,
                                                  Index terms_at_once, Index term_stride) {
  std::array<Terms<Pair>, kPointKinds> lists;
  const Index each_channel = tiles.terms_per_channel();
  for (int kind = 0; kind < kPointKinds; ++kind) {
    std::vector<std::vector<Pair>*> list_of(each_channel);
    for (Index term = 0; term < each_channel; ++term) {
      const bool needed = needs_term(tiles, place, term, kind);
      list_of[term] = needed ? &lists[kind].needed : &lists[kind].spare;
      if (needed) ++lists[kind].needed_by_channel;
    }
    lists[kind].needed.reserve(terms.size());
    Index slot = 0;
    for (auto term = terms.begin(); term != terms.end();) {
      for (std::vector<Pair>* list : list_of) list->push_back({*term++, slot++ * term_stride});
      if (slot == terms_at_once) slot = 0;
    }
  }
  return lists;
}

}  // namespace tileconv::cpu
