// The operators _norm, _norm_convolution, _layer_norm and _activate.
#include <ATen/ops/layer_norm.h>

#include "aten/fused/expressions.h"
#include "aten/fused/operation.h"
#include "aten/fused/tensors.h"
#include "aten/operators.h"

namespace tileconv::aten::fused {
namespace {

using Optional = const std::optional<at::Tensor>&;

at::Tensor given(Optional tensor) { return tensor.value_or(at::Tensor()); }

at::Tensor norm(const at::Tensor& input, std::string_view kind, Index groups, Optional weight,
                Optional bias, Optional mean, Optional variance, bool use_input_stats,
                double momentum, double eps, Optional residual, std::string_view activation,
                double slope) {
  const NormSettings settings{parse_norm_kind(kind), groups, use_input_stats, momentum, eps};
  const Activation parsed = parse_activation(activation, slope);
  check_as_functional(input, settings);
  const at::Tensor normed =
      torch_norm(input, {given(weight), given(bias), given(mean), given(variance)}, settings);
  return in_layout_of(input, torch_activate(normed, {}, given(residual), parsed));
}

at::Tensor norm_convolution(
    const at::Tensor& input, std::string_view kind, Index groups, Optional weight, Optional bias,
    Optional mean, Optional variance, bool use_input_stats, double momentum, double eps,
    std::string_view activation, double slope, const at::Tensor& conv_weight, Optional conv_bias,
    c10::IntArrayRef stride, c10::IntArrayRef padding, c10::IntArrayRef dilation, bool transposed,
    c10::IntArrayRef output_padding, Index conv_groups, std::string_view algorithm) {
  return convolution(norm(input, kind, groups, weight, bias, mean, variance, use_input_stats,
                          momentum, eps, {}, activation, slope),
                     conv_weight, given(conv_bias),
                     {c10::fromIntArrayRefSlow(stride), c10::fromIntArrayRefSlow(padding),
                      c10::fromIntArrayRefSlow(dilation), transposed,
                      c10::fromIntArrayRefSlow(output_padding), conv_groups, algorithm});
}

at::Tensor layer_norm(const at::Tensor& input, c10::IntArrayRef shape, Optional weight,
                      Optional bias, double eps) {
  return at::layer_norm(input, shape, weight, bias, eps);
}

at::Tensor activate(const at::Tensor& input, Optional scale, Optional residual,
                    std::string_view activation, double slope) {
  const at::Tensor result =
      torch_activate(input, given(scale), given(residual), parse_activation(activation, slope));
  return in_layout_of(input, result.is_same(input) ? input.clone() : result);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  const std::string norm_arguments =
      "Tensor input, str kind, int groups, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, bool use_input_stats, float momentum, float eps, ";
  define(library,
         "_norm(" + norm_arguments + "Tensor? residual, str activation, float slope) -> Tensor",
         norm);
  define(library,
         "_norm_convolution(" + norm_arguments +
             "str activation, float slope, Tensor conv_weight, Tensor? conv_bias, int[] stride, "
             "int[] padding, int[] dilation, bool transposed, int[] output_padding, "
             "int conv_groups, str algorithm) -> Tensor",
         norm_convolution);
  define(library,
         "_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, "
         "float eps) -> Tensor",
         layer_norm);
  define(library,
         "_activate(Tensor input, Tensor? scale, Tensor? residual, str activation, float slope) "
         "-> Tensor",
         activate);
}

}  // namespace tileconv::aten::fused
