// What the lanes of a vector run across. With the family, this is the choice that a plan makes.
#pragma once

#include <array>
#include <cstdint>

namespace tileconv::cpu {

enum class VectorAxis : std::uint8_t {
  channels,   // A group's output channels. Inputs are broadcast.
  positions,  // Neighbours along the width: for thin layers, and planar tensors with few taps.
  groups,     // The same channel of neighbouring groups: for depthwise layers and narrow groups.
  weights,    // An output channel's weights, as they lie in memory: for layers with few positions.
};

inline constexpr std::array kVectorAxes = {VectorAxis::channels, VectorAxis::positions,
                                           VectorAxis::groups, VectorAxis::weights};

}  // namespace tileconv::cpu
