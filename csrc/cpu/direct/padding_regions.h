// With a wide dilation or a tiny map, many taps read only padding: over half of them in an atrous
// pyramid. Products with vectors across channels leave those terms out.
#pragma once

#include <vector>

#include "cpu/driver/job.h"

namespace tileconv::cpu {

struct PaddingChoice {
  int axes = 0;        // The outermost ones, along which terms are left out.
  double share = 1;    // What the products then cost, as a share of those with all terms.
  Index products = 1;  // That share out the rows of one.
};
PaddingChoice choose_padding_axes(const Job& job);

// The taps of a phase, in the order of Halo::tap_offsets, come in equal runs. For each run, the
// outputs that must take it into account. Empty if that is all outputs for every tap.
std::vector<Box> reach_of_taps(const Correlation& correlation, int axes, const Coordinates& phase);

// Boxes that cover these extents, so that each lies inside a tap's reach or outside it.
std::vector<Box> padding_regions(const Coordinates& extents, const std::vector<Box>& reaches);

}  // namespace tileconv::cpu
