// Brings a layer's height and width to Winograd's form: squares of `side` outputs and `taps` taps a
// side, each of which takes kPoints multiplications.
//
// A stride splits the strided tensor and the kernel into parts, which count as channels: inputs of
// a forward pass, and outputs of an input gradient. A dilation splits the outputs into sheets with
// dense kernels. A lone sheet would be copied position by position, so along the width a box holds
// those of a small dilation side by side: strands. Taps along the depth are summed like channels.
//
// Along an axis, point 0 serves only a square's first output, and infinity only its last output and
// the kernel's last tap. Where those lie outside the tensor or the kernel, the point is left out.
// That spares a sixth of the work on 7x7 and 14x14 maps, and as much again in a 3x3 layer with a
// stride.
#pragma once

#include <array>
#include <optional>

#include "cpu/driver/job.h"

namespace tileconv::cpu {

// Points that have the same needs: 0, finite or infinite along the height, and along the width.
inline constexpr int kPointKinds = 9;

constexpr int kind_of(Index point) {
  const auto along = [](Index i) { return i == 0 ? 0 : (i == kSide - 1 ? 2 : 1); };
  return 3 * along(point / kSide) + along(point % kSide);
}

struct SquareAxis {
  Index kernel = 1;
  bool reversed = false;                    // An input gradient meets the taps in descending order.
  Index input_parts = 1, output_parts = 1;  // One of them is the stride.
  Index sheets = 1, strands = 1;            // Their product is the dilation.
  Index first_input = 0, first_output = 0;  // Of the first square, in the tensors.
  // The first square begins one output early, and the last one ends late.
  bool leads = false, overhangs = false;

  Index stride() const { return input_parts * output_parts; }
  // The kernel's tap behind a part's tap. It may lie outside the kernel.
  Index tap_of(Index part, Index tap) const {
    return reversed ? kernel - stride() + part - tap * stride() : part + tap * stride();
  }
};

struct Squares {
  Index taps = 0, side = 0;
  std::array<SquareAxis, 2> axes;  // The height and the width.
  Coordinates extents{};           // Of one sheet: batch, depth, and squares.

  std::array<Index, 2> input_parts() const { return {axes[0].input_parts, axes[1].input_parts}; }
  std::array<Index, 2> output_parts() const { return {axes[0].output_parts, axes[1].output_parts}; }
  Index parts() const { return axes[0].stride() * axes[1].stride(); }
  // A part's number along the height, or along the width.
  Index part_along(Index part, int axis) const {
    return axis == 0 ? part / axes[1].stride() : part % axes[1].stride();
  }
  Index sheets() const { return axes[0].sheets * axes[1].sheets; }

  bool needs_part(int kind, Index part) const;
  // The squares that a kind of point needs, of all in a sheet.
  Box needed_by(int kind) const;
  // Of all products, those that are needed.
  double needed_share() const;
};

// Nothing if the job doesn't have that form.
std::optional<Squares> squares_of(const Job& job);

}  // namespace tileconv::cpu
