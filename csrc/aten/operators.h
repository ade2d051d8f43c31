// The two operators, as C++ sees them: a call here goes through the dispatcher.
//
// The dispatcher wants each kernel to spell out its schema's arguments. forward_kernel and
// backward_kernel do that once, so that the kernels can take a Settings.
#pragma once

#include <c10/core/DispatchKeySet.h>

#include <optional>
#include <tuple>

#include "aten/geometry.h"

namespace tileconv::aten {

// Without `keys` the dispatch starts afresh. With them, it goes on at the highest of those keys.
TILECONV_API at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight,
                                    const at::Tensor& bias, const Settings& settings,
                                    std::optional<c10::DispatchKeySet> keys = {});
Gradients convolution_backward(const at::Tensor& grad_output, const at::Tensor& input,
                               const at::Tensor& weight, const Settings& settings,
                               GradientMask mask, std::optional<c10::DispatchKeySet> keys = {});

using GradientTuple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

template <auto kKernel>
at::Tensor forward_kernel(c10::DispatchKeySet keys, const at::Tensor& input,
                          const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                          c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                          c10::SymIntArrayRef dilation, bool transposed,
                          c10::SymIntArrayRef output_padding, c10::SymInt groups,
                          std::string_view algorithm) {
  return kKernel(keys, input, weight, bias.value_or(at::Tensor()),
                 {stride, padding, dilation, transposed, output_padding, groups, algorithm});
}

// The bias's size follows from the weight's, so `bias_sizes` is there for the likeness to ATen.
template <auto kKernel>
GradientTuple backward_kernel(c10::DispatchKeySet keys, const at::Tensor& grad_output,
                              const at::Tensor& input, const at::Tensor& weight,
                              at::OptionalSymIntArrayRef /*bias_sizes*/, c10::SymIntArrayRef stride,
                              c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                              bool transposed, c10::SymIntArrayRef output_padding,
                              c10::SymInt groups, GradientMask mask, std::string_view algorithm) {
  return std::tuple_cat(
      kKernel(keys, grad_output, input, weight,
              {stride, padding, dilation, transposed, output_padding, groups, algorithm}, mask));
}

}  // namespace tileconv::aten
