// Allocates the passes' results, for the real kernels and the Meta kernels alike.
#pragma once

#include "aten/geometry.h"

namespace tileconv::aten {

// Uninitialised. `like` gives the dtype and the device.
at::Tensor empty_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                         const at::Tensor& like);

at::Tensor empty_output(const at::Tensor& input, const Geometry& geometry);
Gradients empty_gradients(const at::Tensor& input, const at::Tensor& weight,
                          const Geometry& geometry, GradientMask mask);

}  // namespace tileconv::aten
