// The operators _norm_convolution and _linked_norm_convolution.
#include "aten/fused/norm_fused_convolution.h"
#include "aten/operators.h"

namespace tileconv::aten::fused {
namespace {

// Whether it is some channels of a dense channels-last tensor, as the gradient of a `cat` gives.
bool can_be_addend(const at::Tensor& term) {
  if (!has_kernels_for(term) || term.size(1) == 1 || term.stride(1) != 1) return false;
  Index stride = term.stride(-1);
  for (Index axis = term.dim() - 1; axis >= 2; stride *= term.size(axis--)) {
    if (term.stride(axis) != stride) return false;
  }
  return term.stride(0) == stride;
}

class NormStep final : public InputStep {
 public:
  NormStep(const NormCall& call, const Saved& saved)
      : norm_(call.kernels(saved)),
        channels_last_(call.channels_last()),
        measures_(call.measures()) {}

  bool channels_last() const override { return channels_last_; }
  void apply(const void* x, void* result) const override { norm_.forward(x, nullptr, result); }
  cpu::Prologue prologue() const override { return norm_.prologue(); }

  void backward(const at::Tensor& x, const at::Tensor& grad, const cpu::Prologue* prologue,
                const Saved& saved, Wanted wanted, TensorList& grads) override {
    cpu::NormGradients places =
        NormCall::gradients(wanted[kNormInput] ? grad : at::Tensor(), saved, wanted, grads);
    at::Tensor addend;
    if (saved.passed.defined() && channels_last_ && measures_ && !NormCall::defers(wanted) &&
        can_be_addend(saved.passed)) {
      addend = std::exchange(saved.passed, {});
      places.addend = {addend.const_data_ptr(), addend.stride(-1)};
    }
    if (prologue != nullptr) return norm_.backward_after(*prologue, x.const_data_ptr(), places);
    if (NormCall::defers(wanted)) places.residual = places.x;  // It is gated in place.
    norm_.backward(x.const_data_ptr(), nullptr, {grad.const_data_ptr()}, places);
  }

 private:
  cpu::Norm norm_;
  const bool channels_last_, measures_;
};

class NormConvolution final : public FusedConvolution {
 public:
  NormConvolution(NormCall call, const Settings& settings, bool offers, bool passes_on)
      : FusedConvolution(settings, offers), call_(std::move(call)), passes_on_(passes_on) {}

  bool passes_on() const override { return passes_on_; }

 private:
  at::Tensor x_of(const Saved& saved) const override {
    return call_.dense_like_result(saved.operands[kNormInput]);
  }
  void prepare(const at::Tensor& x, Wanted /*wanted*/, Saved& saved) override {
    call_.take_statistics(x, saved);
  }
  std::unique_ptr<InputStep> step_of(const Saved& saved) const override {
    return std::make_unique<NormStep>(call_, saved);
  }
  at::Tensor replay_step(const Saved& saved) const override {
    return torch_activate(call_.replay_without_activation(saved), {}, {}, call_.activation());
  }

  NormCall call_;
  const bool passes_on_;
};

TensorList linked_norm_convolution_operator(
    at::TensorList input, std::string_view kind, Index groups, OptionalTensor weight,
    OptionalTensor bias, OptionalTensor mean, OptionalTensor variance, bool use_input_stats,
    double momentum, double eps, std::string_view activation_name, double slope,
    const at::Tensor& conv_weight, OptionalTensor conv_bias, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
    c10::SymIntArrayRef output_padding, Index conv_groups, std::string_view algorithm, bool offers,
    bool passes_on) {
  const TensorList links = checked_links(input);
  const at::Tensor& x = links[kLinkedOutput];
  const NormSettings settings{parse_norm_kind(kind), groups, use_input_stats, momentum, eps};
  check_as_functional(x, settings);
  const NormParameters parameters{given(weight), given(bias), given(mean), given(variance)};
  const Activation activation = parse_activation(activation_name, slope);
  const Settings layer{stride,         padding,     dilation, transposed,
                       output_padding, conv_groups, algorithm};
  const at::Tensor cast_weight = autocast_to_lower_precision(conv_weight);
  const at::Tensor cast_bias = autocast_to_lower_precision(given(conv_bias));
  std::optional<NormCall> call = NormCall::plan(x, parameters, settings, activation);
  const bool fuses =
      call && has_kernels_for({cast_weight, cast_bias}) && cast_weight.dtype() == x.dtype();
  // An alias would need a gradient as soon as a parameter does.
  const bool gives_alias = passes_on && fuses && x.requires_grad();
  TensorList results;
  if (fuses) {
    TensorList operands = call->operands(links, parameters);
    operands.insert(operands.end(), {cast_weight, cast_bias});
    results = run_for_all(
        c10::make_intrusive<NormConvolution>(std::move(*call), layer, offers, gives_alias),
        operands);
  } else {
    results = {convolution(norm(links, parameters, settings, {}, activation)[0], cast_weight,
                           cast_bias, layer)};
  }
  if (passes_on && !gives_alias) results.push_back(x);
  return results;
}

at::Tensor norm_convolution_operator(
    const at::Tensor& input, std::string_view kind, Index groups, OptionalTensor weight,
    OptionalTensor bias, OptionalTensor mean, OptionalTensor variance, bool use_input_stats,
    double momentum, double eps, std::string_view activation, double slope,
    const at::Tensor& conv_weight, OptionalTensor conv_bias, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
    c10::SymIntArrayRef output_padding, Index conv_groups, std::string_view algorithm) {
  return linked_norm_convolution_operator(
      input, kind, groups, weight, bias, mean, variance, use_input_stats, momentum, eps, activation,
      slope, conv_weight, conv_bias, stride, padding, dilation, transposed, output_padding,
      conv_groups, algorithm, false, false)[0];
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  const std::string arguments =
      std::string(kNormArguments) +
      "str activation, float slope, Tensor conv_weight, Tensor? conv_bias, " +
      std::string(kShapeArguments) + "int conv_groups, str algorithm";
  define(library, "_norm_convolution(Tensor input, " + arguments + ") -> Tensor",
         norm_convolution_operator);
  define(library,
         "_linked_norm_convolution(Tensor[] input, " + arguments +
             ", bool offers, bool passes_on) -> Tensor[]",
         linked_norm_convolution_operator);
}

}  // namespace tileconv::aten::fused
