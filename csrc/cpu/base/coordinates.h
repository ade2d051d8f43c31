// Positions, and boxes of them.
#pragma once

#include <algorithm>
#include <array>

#include "core/problem.h"

namespace tileconv::cpu {

// Batch, depth, height, width.
inline constexpr int kCoordinates = 1 + kAxes;
inline constexpr int kWidth = kCoordinates - 1;
using Coordinates = std::array<Index, kCoordinates>;

constexpr Coordinates with_batch(Index batch, const Extents& space) {
  return {batch, space[0], space[1], space[2]};
}
constexpr Index volume(const Coordinates& size) { return size[0] * size[1] * size[2] * size[3]; }
constexpr Coordinates scaled(const Coordinates& a, const Coordinates& b) {
  return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
}
constexpr Index dot(const Coordinates& a, const Coordinates& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

// Calls visit(position) for each position below `size`, the width fastest.
template <class Visit>
void for_each_position(const Coordinates& size, Visit visit) {
  for (Index n = 0; n < size[0]; ++n) {
    for (Index d = 0; d < size[1]; ++d) {
      for (Index h = 0; h < size[2]; ++h) {
        for (Index w = 0; w < size[3]; ++w) visit(Coordinates{n, d, h, w});
      }
    }
  }
}

struct Box {
  Coordinates origin{};
  Coordinates size{1, 1, 1, 1};
};

// The part of `box` that lies in `other`, counted from the origin of `box`. It may have no volume.
inline Box part_of(const Box& box, const Box& other) {
  Box part;
  for (int a = 0; a < kCoordinates; ++a) {
    const Index begin = other.origin[a] - box.origin[a];
    part.origin[a] = std::clamp<Index>(begin, 0, box.size[a]);
    part.size[a] = std::clamp(begin + other.size[a], part.origin[a], box.size[a]) - part.origin[a];
  }
  return part;
}

}  // namespace tileconv::cpu
