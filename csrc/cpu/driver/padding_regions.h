// With a wide dilation, many taps read only padding: over half of them in an atrous pyramid.
// Products with vectors across channels leave those terms out.
#pragma once

#include <vector>

#include "cpu/driver/correlation.h"

namespace tileconv::cpu {

// Of all terms, those that are still computed.
double share_of_terms(const Correlation& correlation, VectorAxis vectors);

// For each tap, in the order of Halo::tap_offsets, the outputs that must take it into account.
// Empty if that is all outputs for every tap.
std::vector<Box> reach_of_taps(const Correlation& correlation, VectorAxis vectors);

// Boxes that cover these extents, so that each lies inside a tap's reach or outside it.
std::vector<Box> padding_regions(const Coordinates& extents, const std::vector<Box>& reaches);

}  // namespace tileconv::cpu
