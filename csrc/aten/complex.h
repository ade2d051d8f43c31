// Complex passes, as real ones on strided views of the real and imaginary parts.
//
// A product takes four real passes. Gauss's three would lose digits when the parts differ in size.
#pragma once

#include "aten/backend.h"
#include "aten/geometry.h"

namespace tileconv::aten {

at::Tensor complex_forward(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const Settings& settings,
                           const Geometry& geometry, const Overrides& overrides);

// As everywhere in autograd, a gradient is the upstream one times the other factor's conjugate.
Gradients complex_backward(const at::Tensor& grad_output, const at::Tensor& input,
                           const at::Tensor& weight, const Settings& settings,
                           const Geometry& geometry, GradientMask mask, const Overrides& overrides);

}  // namespace tileconv::aten
