// The operators' arguments other than tensors, exactly as the caller gave them: unchecked.
#pragma once

#include <c10/core/SymIntArrayRef.h>

#include <array>
#include <string_view>

// Marks what the Python module needs from the operator library.
#define TILECONV_API __attribute__((visibility("default")))

namespace tileconv::aten {

// It owns nothing. A list has one entry for each axis, or one for all of them.
struct Settings {
  c10::SymIntArrayRef stride;
  c10::SymIntArrayRef padding;  // Or two for each axis in turn: before it, and after it.
  c10::SymIntArrayRef dilation;
  bool transposed = false;
  c10::SymIntArrayRef output_padding;  // Read only if `transposed`.
  c10::SymInt groups = 1;
  std::string_view algorithm = "auto";
};

// Arrays of gradients, and masks of the wanted ones, are in this order.
enum Operand : std::size_t { kInput, kWeight, kBias, kOperands };
using GradientMask = std::array<bool, kOperands>;

}  // namespace tileconv::aten
