// Checks a call's arguments, and works out the shape of its result.
//
// Sizes are symbolic, so torch.compile and the real kernels share every rule and message. Whatever
// passes these checks is safe to hand to a backend.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "aten/settings.h"
#include "core/problem.h"

namespace tileconv::aten {

struct AxisSettings {
  c10::SymInt stride, dilation, pad_before, pad_after, output_padding;
};

struct Geometry {
  int rank = 0;
  std::array<AxisSettings, kAxes> axes;  // The first `rank` are used.
  bool transposed = false;
  c10::SymInt groups;
  Algorithm algorithm = Algorithm::automatic;
  c10::SymDimVector output_sizes;
  at::MemoryFormat output_format = at::MemoryFormat::Contiguous;
  // Without one, a gradient takes its operand's layout, which spares autograd a copy.
  std::optional<at::MemoryFormat> gradient_format;
};

using Gradients = std::array<at::Tensor, kOperands>;  // Undefined where not wanted.

Algorithm parse_algorithm(std::string_view text);

// Throws an error that names the argument at fault. `bias` may be undefined.
Geometry check_arguments(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const Settings& settings);
Geometry check_backward_arguments(const at::Tensor& grad_output, const at::Tensor& input,
                                  const at::Tensor& weight, const Settings& settings);

}  // namespace tileconv::aten
