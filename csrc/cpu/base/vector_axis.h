// What the lanes of a vector run across. With the family, this is the choice that a plan makes.
#pragma once

#include <array>
#include <cstdint>

namespace tileconv::cpu {

enum class VectorAxis : std::uint8_t {
  channels,   // A group's output channels. Inputs are broadcast.
  positions,  // Neighbours along the width: for thin layers, and planar tensors with few taps.
  groups,     // The same channel of neighbouring groups: for depthwise layers and narrow groups.
};

inline constexpr std::array kVectorAxes = {VectorAxis::channels, VectorAxis::positions,
                                           VectorAxis::groups};

}  // namespace tileconv::cpu
