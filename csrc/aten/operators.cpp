#include "aten/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "aten/passes.h"
#include "aten/results.h"

namespace tileconv::aten {
namespace {

at::Tensor forward_on_device(c10::DispatchKeySet /*keys*/, const at::Tensor& input,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const Settings& settings) {
  return run_forward(input, weight, bias, settings);
}

Gradients backward_on_device(c10::DispatchKeySet /*keys*/, const at::Tensor& grad_output,
                             const at::Tensor& input, const at::Tensor& weight,
                             const Settings& settings, GradientMask mask) {
  return run_backward(grad_output, input, weight, settings, mask);
}

at::Tensor forward_on_meta(c10::DispatchKeySet /*keys*/, const at::Tensor& input,
                           const at::Tensor& weight, const at::Tensor& bias,
                           const Settings& settings) {
  return empty_output(input, check_arguments(input, weight, bias, settings));
}

Gradients backward_on_meta(c10::DispatchKeySet /*keys*/, const at::Tensor& grad_output,
                           const at::Tensor& input, const at::Tensor& weight,
                           const Settings& settings, GradientMask mask) {
  const Geometry geometry = check_backward_arguments(grad_output, input, weight, settings);
  return empty_gradients(input, weight, geometry, mask);
}

// The kernel is there for its type alone.
template <typename Result, typename... Arguments>
auto find_operator(const char* name, Result (* /*kernel*/)(c10::DispatchKeySet, Arguments...)) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Result(Arguments...)>();
}

template <typename Handle, typename... Arguments>
auto dispatch(const Handle& handle, std::optional<c10::DispatchKeySet> keys,
              const Arguments&... arguments) {
  return keys ? handle.redispatch(*keys, arguments...) : handle.call(arguments...);
}

}  // namespace

at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       const Settings& settings, std::optional<c10::DispatchKeySet> keys) {
  static const auto handle =
      find_operator("tileconv::convolution", forward_kernel<forward_on_device>);
  return dispatch(handle, keys, input, weight, bias.defined() ? std::optional(bias) : std::nullopt,
                  settings.stride, settings.padding, settings.dilation, settings.transposed,
                  settings.output_padding, settings.groups, settings.algorithm);
}

Gradients convolution_backward(const at::Tensor& grad_output, const at::Tensor& input,
                               const at::Tensor& weight, const Settings& settings,
                               GradientMask mask, std::optional<c10::DispatchKeySet> keys) {
  static const auto handle =
      find_operator("tileconv::convolution_backward", backward_kernel<backward_on_device>);
  auto [by_input, by_weight, by_bias] =
      dispatch(handle, keys, grad_output, input, weight, std::nullopt, settings.stride,
               settings.padding, settings.dilation, settings.transposed, settings.output_padding,
               settings.groups, mask, settings.algorithm);
  return {std::move(by_input), std::move(by_weight), std::move(by_bias)};
}

// Saved models hold these schemas, so they may only ever gain arguments with defaults.
TORCH_LIBRARY(tileconv, library) {
  // The results' strides follow from the arguments', so a compiler must not change those.
  const std::vector tags = {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides};
  library.def(
      "convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
      "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, "
      "str algorithm='auto') -> Tensor",
      tags);
  library.def(
      "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, "
      "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, "
      "SymInt[] output_padding, SymInt groups, bool[3] output_mask, str algorithm='auto') "
      "-> (Tensor, Tensor, Tensor)",
      tags);
}

// This key stands for every device, so that those without our kernels reach the hand-over.
TORCH_LIBRARY_IMPL(tileconv, CompositeExplicitAutograd, library) {
  library.impl("convolution", TORCH_FN(forward_kernel<forward_on_device>));
  library.impl("convolution_backward", TORCH_FN(backward_kernel<backward_on_device>));
}

TORCH_LIBRARY_IMPL(tileconv, Meta, library) {
  library.impl("convolution", TORCH_FN(forward_kernel<forward_on_meta>));
  library.impl("convolution_backward", TORCH_FN(backward_kernel<backward_on_meta>));
}

}  // namespace tileconv::aten
