// Lets torch run a call, and gives the results the strides that the Meta kernels promised.
#pragma once

#include "aten/geometry.h"

namespace tileconv::aten {

at::Tensor torch_forward(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const Geometry& geometry);
Gradients torch_backward(const at::Tensor& grad_output, const at::Tensor& input,
                         const at::Tensor& weight, const Geometry& geometry, GradientMask mask);

}  // namespace tileconv::aten
