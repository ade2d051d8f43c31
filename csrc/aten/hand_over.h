// Lets torch run a call, and gives the results the strides that the Meta kernels promised.
#pragma once

#include "aten/geometry.h"

namespace tileconv::aten {

at::Tensor torch_forward(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const Geometry& geometry);
Gradients torch_backward(const at::Tensor& grad_output, const at::Tensor& input,
                         const at::Tensor& weight, const Geometry& geometry, GradientMask mask);

// Of this process so far, so that a test can tell whose kernels it has tried.
TILECONV_API Index count_hand_overs();

}  // namespace tileconv::aten
