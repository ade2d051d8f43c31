// The operators _norm and _norm_convolution.
#include "aten/fused/norm.h"

#include "aten/fused/tensors.h"
#include "aten/operators.h"
#include "aten/passes.h"
#include "aten/results.h"
#include "cpu/after_norm.h"
#include "cpu/runtime/pages.h"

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

// Depthwise and pointwise layers activate each tile as they read it. For the others, the activated
// tensor lives while they run, and is computed again for the weight's gradient.
class NormConvolution final : public Operation {
 public:
  enum : std::uint8_t { kConvWeight = kNormOperands, kConvBias, kOperandCount };

  NormConvolution(NormCall call, KeptSettings settings)
      : call_(std::move(call)), settings_(std::move(settings)) {}

  at::Tensor forward(const TensorList& operands, Wanted /*wanted*/, Saved& saved) override {
    const at::Tensor x = call_.dense_like_result(operands[kNormInput]);
    const at::Tensor &weight = operands[kConvWeight], bias = dense(operands[kConvBias]);
    call_.take_statistics(x, saved);
    saved.operands[kConvBias].reset();
    const cpu::Norm norm = call_.kernels(saved);
    if (tries_prologue()) {
      const Geometry geometry = check_arguments(x, weight, bias, settings_.view());
      at::Tensor output = empty_output(x, geometry);
      cpu::Prologue prologue = norm.prologue();
      if (cpu::run_after(prologue, problem_of(x, weight, output, geometry), Pass::forward,
                         {{.x = x.const_data_ptr(),
                           .w = weight.const_data_ptr(),
                           .bias = address_of(bias).data},
                          {.y = prepared(output)}},
                         options(geometry), thread_count())) {
        return output;
      }
    }
    return convolution(activated(norm, x), weight, bias, settings_.view());
  }

  TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted wanted) const override {
    const at::Tensor x = call_.dense_like_result(saved.operands[kNormInput]);
    const at::Tensor& weight = saved.operands[kConvWeight];
    cpu::Norm norm = call_.kernels(saved);
    const GradientMask mask{wanted[kNormInput] || wanted[kNormWeight] || wanted[kNormBias],
                            wanted[kConvWeight], wanted[kConvBias]};
    cpu::Prologue prologue = norm.prologue();
    std::optional<Gradients> of_layer = gated_gradients(prologue, grad, x, weight, mask);
    const bool gated = of_layer.has_value();
    if (!gated) {  // Only the weight's gradient reads the values of the layer's input.
      of_layer = convolution_backward(grad, mask[kWeight] ? activated(norm, x) : x, weight,
                                      settings_.view(), mask);
    }
    TensorList grads{{}, {}, {}, (*of_layer)[kWeight], (*of_layer)[kBias]};
    if (!mask[kInput]) return grads;
    const at::Tensor upstream = call_.dense_like_result((*of_layer)[kInput]);
    if (wanted[kNormInput]) grads[kNormInput] = upstream;  // It is overwritten.
    const cpu::NormGradients places = NormCall::gradients(saved, wanted, grads);
    if (gated) {
      norm.backward_after(prologue, x.const_data_ptr(), upstream.const_data_ptr(), places);
    } else {
      norm.backward(x.const_data_ptr(), nullptr, upstream.const_data_ptr(), places);
    }
    return grads;
  }

  at::Tensor replay(const Saved& saved) const override {
    return convolution(
        torch_activate(call_.replay_without_activation(saved), {}, {}, call_.activation()),
        saved.operands[kConvWeight], saved.operands[kConvBias], settings_.view());
  }

 private:
  bool tries_prologue() const { return call_.may_be_prologue() && !settings_.transposed; }

  static cpu::Options options(const Geometry& geometry) {
    return {.algorithm = on_cpu(geometry.algorithm)};
  }

  static void* prepared(const at::Tensor& result) {
    if (!result.defined()) return nullptr;
    cpu::advise_huge_pages(result.mutable_data_ptr(), result.nbytes());
    return result.mutable_data_ptr();
  }

  at::Tensor activated(const cpu::Norm& norm, const at::Tensor& x) const {
    at::Tensor result = call_.empty_like_result(x);
    norm.forward(x.const_data_ptr(), nullptr, result.mutable_data_ptr());
    return result;
  }

  std::optional<Gradients> gated_gradients(cpu::Prologue& prologue, const at::Tensor& grad,
                                           const at::Tensor& x, const at::Tensor& weight,
                                           GradientMask mask) const {
    if (!tries_prologue() || !mask[kInput] || !mask[kWeight]) return {};
    const Geometry geometry = check_backward_arguments(grad, x, weight, settings_.view());
    Gradients grads = empty_gradients(x, weight, geometry, mask);
    const Operands operands{
        {.x = x.const_data_ptr(), .w = weight.const_data_ptr(), .y = grad.const_data_ptr()},
        {.x = prepared(grads[kInput]),
         .w = prepared(grads[kWeight]),
         .bias = prepared(grads[kBias])}};
    if (!cpu::run_after(prologue, problem_of(x, weight, grad, geometry, grads),
                        Pass::both_gradients, operands, options(geometry), thread_count())) {
      return {};
    }
    return grads;
  }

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
