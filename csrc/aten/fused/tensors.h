// Between torch's tensors and the dense arrays that the fused operators' kernels take.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/problem.h"

namespace tileconv::aten::fused {

// Of a tensor that passes has_kernels_for().
DType dtype_of(const at::Tensor& tensor);

inline const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}
inline void* result_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

// How many the kernels may use.
int thread_count();

// Whether a 3-D to 5-D tensor has its channels side by side. It need not be dense.
bool is_channels_last(const at::Tensor& tensor);

// Whether the tensors of a linear layer fit each other, without broadcasting.
bool is_plain_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias);

// While it lives, this thread's results lie in cpu/frozen/memory.h's memory, or don't.
class KeptResults {
 public:
  explicit KeptResults(bool kept);
  ~KeptResults();
  KeptResults(const KeptResults&) = delete;
  KeptResults& operator=(const KeptResults&) = delete;

 private:
  bool before_;
};
// Whether they do now, or this operand does. Then an operator is part of a frozen model.
bool wants_kept_results(const at::Tensor& operand);
// Whether it is such a result, and nobody else holds it or its memory.
bool is_last_use_of_kept(const at::Tensor& tensor);

// Uninitialised, also in deterministic mode, and on huge pages if it is large.
at::Tensor empty_result(c10::IntArrayRef sizes, at::ScalarType type, bool channels_last = false);

// The tensor itself if it is dense in that layout or undefined, and else a copy that is.
at::Tensor dense(const at::Tensor& tensor, bool channels_last = false);

// Gives the result of a torch expression the layout that our kernels would have given it.
at::Tensor in_layout_of(const at::Tensor& input, const at::Tensor& result);

}  // namespace tileconv::aten::fused
