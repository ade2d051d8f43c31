// Between torch's tensors and the dense arrays that the fused operators' kernels take.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/problem.h"

namespace tileconv::aten::fused {

// Of a tensor that passes has_kernels_for().
DType dtype_of(const at::Tensor& tensor);

// How many the kernels may use.
int thread_count();

// Whether a 3-D to 5-D tensor has its channels side by side. It need not be dense.
bool is_channels_last(const at::Tensor& tensor);

// Uninitialised, also in deterministic mode, and on huge pages if it is large.
at::Tensor empty_result(c10::IntArrayRef sizes, at::ScalarType type, bool channels_last = false);

// The tensor itself if it is dense in that layout or undefined, and else a copy that is.
at::Tensor dense(const at::Tensor& tensor, bool channels_last = false);

// Gives the result of a torch expression the layout that our kernels would have given it.
at::Tensor in_layout_of(const at::Tensor& input, const at::Tensor& result);

}  // namespace tileconv::aten::fused
