// The operators _norm and _norm_convolution.
#include "aten/fused/norm.h"

#include "aten/fused/tensors.h"
#include "aten/operators.h"

namespace tileconv::aten::fused {
namespace {

class NormOperation final : public Operation {
 public:
  enum : std::uint8_t { kResidual = kNormOperands, kOperandCount };

  // After a residual, the activation is none or ReLU.
  explicit NormOperation(NormCall call) : call_(std::move(call)) {}

  at::Tensor forward(const TensorList& operands, Wanted /*wanted*/, Saved& saved) override {
    const at::Tensor x = call_.dense_like_result(operands[kNormInput]);
    const at::Tensor residual = call_.dense_like_result(operands[kResidual]);
    at::Tensor result = call_.empty_like_result(x);
    call_.take_statistics(x, saved);
    call_.kernels(saved).forward(x.const_data_ptr(), address_of(residual).data,
                                 result.mutable_data_ptr());
    saved.operands[kResidual].reset();
    if (residual.defined() && activates()) saved.result = result;
    return result;
  }

  TensorList backward(const at::Tensor& given_grad, const Saved& saved,
                      Wanted wanted) const override {
    const at::Tensor x = call_.dense_like_result(saved.operands[kNormInput]);
    const at::Tensor result = call_.dense_like_result(saved.result);
    const at::Tensor grad = call_.dense_like_result(given_grad);
    TensorList grads(kOperandCount);
    if (wanted[kNormInput]) grads[kNormInput] = call_.empty_like_result(x);
    cpu::NormGradients places = NormCall::gradients(saved, wanted, grads);
    if (wanted[kResidual]) {
      grads[kResidual] = activates() ? call_.empty_like_result(x) : grad;
      if (activates()) places.residual = grads[kResidual].mutable_data_ptr();
    }
    call_.kernels(saved).backward(x.const_data_ptr(), address_of(result).data,
                                  grad.const_data_ptr(), places);
    return grads;
  }

  at::Tensor replay(const Saved& saved) const override {
    return replay_activate(call_.replay_without_activation(saved), {}, saved.operands[kResidual],
                           call_.activation(), saved.result);
  }

 private:
  bool activates() const { return call_.activation().kind != ActivationKind::none; }

  NormCall call_;
};

// A Settings that owns its lists.
struct KeptSettings {
  Settings view() const {
    return {c10::fromIntArrayRefSlow(stride),
            c10::fromIntArrayRefSlow(padding),
            c10::fromIntArrayRefSlow(dilation),
            transposed,
            c10::fromIntArrayRefSlow(output_padding),
            groups,
            algorithm};
  }

  at::DimVector stride, padding, dilation;
  bool transposed;
  at::DimVector output_padding;
  Index groups;
  std::string algorithm;
};

// The activated tensor is computed again for the weight's gradient.
class NormConvolution final : public Operation {
 public:
  enum : std::uint8_t { kConvWeight = kNormOperands, kConvBias, kOperandCount };

  NormConvolution(NormCall call, KeptSettings settings)
      : call_(std::move(call)), settings_(std::move(settings)) {}

  at::Tensor forward(const TensorList& operands, Wanted /*wanted*/, Saved& saved) override {
    const at::Tensor x = call_.dense_like_result(operands[kNormInput]);
    const at::Tensor activated = call_.empty_like_result(x);
    call_.take_statistics(x, saved);
    call_.kernels(saved).forward(x.const_data_ptr(), nullptr, activated.mutable_data_ptr());
    saved.operands[kConvBias].reset();
    return convolution(activated, operands[kConvWeight], operands[kConvBias], settings_.view());
  }

  TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted wanted) const override {
    const at::Tensor x = call_.dense_like_result(saved.operands[kNormInput]);
    cpu::Norm norm = call_.kernels(saved);
    at::Tensor activated = x;  // Only the weight's gradient reads its values.
    if (wanted[kConvWeight]) {
      activated = call_.empty_like_result(x);
      norm.forward(x.const_data_ptr(), nullptr, activated.mutable_data_ptr());
    }
    const bool reaches_norm = wanted[kNormInput] || wanted[kNormWeight] || wanted[kNormBias];
    auto [by_activated, by_weight, by_bias] =
        convolution_backward(grad, activated, saved.operands[kConvWeight], settings_.view(),
                             {reaches_norm, wanted[kConvWeight], wanted[kConvBias]});
    activated.reset();
    TensorList grads{{}, {}, {}, std::move(by_weight), std::move(by_bias)};
    if (!reaches_norm) return grads;
    by_activated = call_.dense_like_result(by_activated);
    if (wanted[kNormInput]) grads[kNormInput] = by_activated;
    norm.backward(x.const_data_ptr(), nullptr, by_activated.const_data_ptr(),
                  NormCall::gradients(saved, wanted, grads));
    return grads;
  }

  at::Tensor replay(const Saved& saved) const override {
    return convolution(
        torch_activate(call_.replay_without_activation(saved), {}, {}, call_.activation()),
        saved.operands[kConvWeight], saved.operands[kConvBias], settings_.view());
  }

 private:
  NormCall call_;
  const KeptSettings settings_;
};

at::Tensor norm(const at::Tensor& input, const NormParameters& parameters,
                const NormSettings& settings, const at::Tensor& residual, Activation activation) {
  const bool fuses_residual = residual.defined() && has_kernels_for({input, residual}) &&
                              residual.sizes() == input.sizes() &&
                              residual.dtype() == input.dtype();
  // Any other activation after a residual has to save their sum.
  const bool fuses_activation =
      !residual.defined() || (fuses_residual && activation.kind == ActivationKind::relu);
  const Activation fused = fuses_activation ? activation : Activation();
  std::optional<NormCall> call = NormCall::plan(input, parameters, settings, fused);
  if (!call) {
    return in_layout_of(
        input, torch_activate(torch_norm(input, parameters, settings), {}, residual, activation));
  }
  const at::Tensor result =
      run(c10::make_intrusive<NormOperation>(std::move(*call)),
          {input, parameters.weight, parameters.bias, fuses_residual ? residual : at::Tensor()});
  if (fuses_activation || (fuses_residual && activation.kind == ActivationKind::none))
    return result;
  return activate(result, {}, fuses_residual ? at::Tensor() : residual, activation);
}

at::Tensor norm_operator(const at::Tensor& input, std::string_view kind, Index groups,
                         OptionalTensor weight, OptionalTensor bias, OptionalTensor mean,
                         OptionalTensor variance, bool use_input_stats, double momentum, double eps,
                         OptionalTensor residual, std::string_view activation, double slope) {
  const NormSettings settings{parse_norm_kind(kind), groups, use_input_stats, momentum, eps};
  check_as_functional(input, settings);
  return norm(input, {given(weight), given(bias), given(mean), given(variance)}, settings,
              given(residual), parse_activation(activation, slope));
}

at::Tensor norm_convolution_operator(
    const at::Tensor& input, std::string_view kind, Index groups, OptionalTensor weight,
    OptionalTensor bias, OptionalTensor mean, OptionalTensor variance, bool use_input_stats,
    double momentum, double eps, std::string_view activation_name, double slope,
    const at::Tensor& conv_weight, OptionalTensor conv_bias, c10::IntArrayRef stride,
    c10::IntArrayRef padding, c10::IntArrayRef dilation, bool transposed,
    c10::IntArrayRef output_padding, Index conv_groups, std::string_view algorithm) {
  const NormSettings settings{parse_norm_kind(kind), groups, use_input_stats, momentum, eps};
  check_as_functional(input, settings);
  const NormParameters parameters{given(weight), given(bias), given(mean), given(variance)};
  const Activation activation = parse_activation(activation_name, slope);
  KeptSettings kept{at::DimVector(stride),         at::DimVector(padding),
                    at::DimVector(dilation),       transposed,
                    at::DimVector(output_padding), conv_groups,
                    std::string(algorithm)};
  const at::Tensor cast_weight = autocast_to_lower_precision(conv_weight);
  const at::Tensor cast_bias = autocast_to_lower_precision(given(conv_bias));
  std::optional<NormCall> call = NormCall::plan(input, parameters, settings, activation);
  if (!call || !has_kernels_for({cast_weight, cast_bias}) || cast_weight.dtype() != input.dtype()) {
    return convolution(norm(input, parameters, settings, {}, activation), cast_weight, cast_bias,
                       kept.view());
  }
  return run(c10::make_intrusive<NormConvolution>(std::move(*call), std::move(kept)),
             {input, parameters.weight, parameters.bias, cast_weight, cast_bias});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  const std::string norm_arguments =
      "Tensor input, str kind, int groups, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, bool use_input_stats, float momentum, float eps, ";
  define(library,
         "_norm(" + norm_arguments + "Tensor? residual, str activation, float slope) -> Tensor",
         norm_operator);
  define(library,
         "_norm_convolution(" + norm_arguments +
             "str activation, float slope, Tensor conv_weight, Tensor? conv_bias, int[] stride, "
             "int[] padding, int[] dilation, bool transposed, int[] output_padding, "
             "int conv_groups, str algorithm) -> Tensor",
         norm_convolution_operator);
}

}  // namespace tileconv::aten::fused
