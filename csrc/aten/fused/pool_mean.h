// The operator _mean, which is also global pooling.
#pragma once

#include <ATen/core/Tensor.h>

namespace tileconv::aten::fused {

at::Tensor mean(const at::Tensor& input, c10::IntArrayRef dims, bool keepdim);

}  // namespace tileconv::aten::fused
