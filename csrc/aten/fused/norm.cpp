// The operators _norm and _linked_norm.
#include "aten/fused/norm.h"

#include "aten/fused/tensors.h"

namespace tileconv::aten::fused {
namespace {

// Whether it has one value for each sample and channel, as the gradient of a global mean has.
bool is_spread_over_positions(const at::Tensor& grad) {
  if (grad.dim() < 3 || grad.size(1) == 1) return false;
  for (Index axis = 2; axis < grad.dim(); ++axis) {
    if (grad.size(axis) > 1 && grad.stride(axis) != 0) return false;
  }
  return true;
}

// It may give its result twice, for two users. Their gradients are then added as they are read.
class NormOperation final : public Operation {
 public:
  enum : std::uint8_t { kResidual = kNormOperands, kOperandCount };

  // After a residual, the activation is none or ReLU.
  NormOperation(NormCall call, bool twice) : call_(std::move(call)), twice_(twice) {}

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

  TensorList further_results(const at::Tensor& result) override {
    return twice_ ? TensorList{result.alias()} : TensorList();
  }

  TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted wanted) const override {
    return backward_of_sum(grad, {}, saved, wanted);
  }

  TensorList backward_of_all(const TensorList& grads, const Saved& saved,
                             Wanted wanted) const override {
    const bool in_order = grads[0].defined() && !is_spread_over_positions(grads[0]);
    return backward_of_sum(grads[in_order ? 0 : 1], grads[in_order ? 1 : 0], saved, wanted);
  }

  at::Tensor joined(const TensorList& grads, const Saved& /*saved*/) const override {
    return grads[0].defined() ? grads[0].add(grads[1]) : grads[1];
  }

  at::Tensor replay(const Saved& saved) const override {
    return replay_activate(call_.replay_without_activation(saved), {}, saved.operands[kResidual],
                           call_.activation(), saved.result);
  }

 private:
  bool activates() const { return call_.activation().kind != ActivationKind::none; }

  TensorList backward_of_sum(at::Tensor grad, at::Tensor second, const Saved& saved,
                             Wanted wanted) const {
    const at::Tensor x = call_.dense_like_result(saved.operands[kNormInput]);
    const at::Tensor result = call_.dense_like_result(saved.result);
    const bool is_small =
        second.defined() && call_.channels_last() && is_spread_over_positions(second);
    grad = call_.dense_like_result(grad);
    second =
        is_small
            ? dense(second.as_strided(second.sizes().slice(0, 2), second.strides().slice(0, 2)))
            : call_.dense_like_result(second);

    const bool defers = NormCall::defers(wanted), gated_is_new = activates() || second.defined();
    TensorList grads(kOperandCount);
    if (defers || wanted[kResidual])
      grads[kResidual] = gated_is_new ? call_.empty_like_result(x) : grad;
    const at::Tensor& gated = grads[kResidual];
    at::Tensor x_grad;
    if (wanted[kNormInput]) x_grad = defers ? gated : call_.empty_like_result(x);
    cpu::NormGradients places = NormCall::gradients(x_grad, saved, wanted, grads);
    if (gated_is_new) places.residual = result_or_null(gated);
    call_.kernels(saved).backward(x.const_data_ptr(), data_or_null(result),
                                  {grad.const_data_ptr(), data_or_null(second), is_small}, places);
    return grads;
  }

  NormCall call_;
  const bool twice_;
};

TensorList linked_norm_operator(at::TensorList input, std::string_view kind, Index groups,
                                OptionalTensor weight, OptionalTensor bias, OptionalTensor mean,
                                OptionalTensor variance, bool use_input_stats, double momentum,
                                double eps, OptionalTensor residual, std::string_view activation,
                                double slope, bool twice) {
  const TensorList links = checked_links(input);
  const NormSettings settings{parse_norm_kind(kind), groups, use_input_stats, momentum, eps};
  check_as_functional(input[0], settings);
  return norm(links, {given(weight), given(bias), given(mean), given(variance)}, settings,
              given(residual), parse_activation(activation, slope), twice);
}

at::Tensor norm_operator(const at::Tensor& input, std::string_view kind, Index groups,
                         OptionalTensor weight, OptionalTensor bias, OptionalTensor mean,
                         OptionalTensor variance, bool use_input_stats, double momentum, double eps,
                         OptionalTensor residual, std::string_view activation, double slope) {
  return linked_norm_operator(input, kind, groups, weight, bias, mean, variance, use_input_stats,
                              momentum, eps, residual, activation, slope, false)[0];
}

}  // namespace

TensorList norm(const TensorList& links, const NormParameters& parameters,
                const NormSettings& settings, const at::Tensor& residual, Activation activation,
                bool twice) {
  const at::Tensor& input = links[kLinkedOutput];
  const auto as_list = [twice](const at::Tensor& result) {
    return TensorList(twice ? 2 : 1, result);
  };
  const bool fuses_residual = residual.defined() && has_kernels_for({input, residual}) &&
                              residual.sizes() == input.sizes() &&
                              residual.dtype() == input.dtype();
  // Any other activation after a residual has to save their sum.
  const bool fuses_activation =
      !residual.defined() || (fuses_residual && activation.kind == ActivationKind::relu);
  const Activation fused = fuses_activation ? activation : Activation();
  std::optional<NormCall> call = NormCall::plan(input, parameters, settings, fused);
  if (!call) {
    return as_list(in_layout_of(
        input, torch_activate(torch_norm(input, parameters, settings), {}, residual, activation)));
  }
  const bool is_all =
      fuses_activation || (fuses_residual && activation.kind == ActivationKind::none);
  TensorList operands = call->operands(links, parameters);
  operands.push_back(fuses_residual ? residual : at::Tensor());
  TensorList results =
      run_for_all(c10::make_intrusive<NormOperation>(std::move(*call), twice && is_all), operands);
  if (is_all) return results;
  return as_list(activate(results[0], {}, fuses_residual ? at::Tensor() : residual, activation));
}

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  const std::string arguments =
      std::string(kNormArguments) + "Tensor? residual, str activation, float slope";
  define(library, "_norm(Tensor input, " + arguments + ") -> Tensor", norm_operator);
  define(library, "_linked_norm(Tensor[] input, " + arguments + ", bool twice) -> Tensor[]",
         linked_norm_operator);
}

}  // namespace tileconv::aten::fused
