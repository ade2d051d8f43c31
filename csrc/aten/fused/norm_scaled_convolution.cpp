// The operators _scaled_convolution and _linked_convolution: convolution(input * scale).
#include <ATen/autocast_mode.h>

#include "aten/fused/norm_fused_convolution.h"
#include "aten/operators.h"
#include "aten/results.h"
#include "cpu/norm/activate.h"

namespace tileconv::aten::fused {
namespace {

constexpr NormOperand kScaleOperand = kNormWeight;

class ScaleStep final : public InputStep {
 public:
  ScaleStep(const at::Tensor& x, const at::Tensor& scale)
      : kernels_({.dtype = dtype_of(x),
                  .batch = x.size(0),
                  .channels = x.size(1),
                  .positions = x.numel() / scale.numel(),
                  .channels_last = true,
                  .per_sample = true},
                 {}, {address_of(dense(scale)), true, true}, {}, {thread_count()}) {}

  bool channels_last() const override { return true; }
  void apply(const void* x, void* result) const override { kernels_.forward(x, nullptr, result); }
  cpu::Prologue prologue() const override { return kernels_.prologue(); }

  void backward(const at::Tensor& x, const at::Tensor& grad, const cpu::Prologue* prologue,
                const Saved& saved, Wanted wanted, TensorList& grads) override {
    if (wanted[kNormInput]) grads[kNormInput] = grad;
    if (wanted[kScaleOperand])
      grads[kScaleOperand] = empty_result(saved.operands[kScaleOperand].sizes(), x.scalar_type());
    const cpu::ActivateGradients places{.x = result_or_null(grads[kNormInput]),
                                        .scale = address_of(grads[kScaleOperand])};
    if (prologue != nullptr) return kernels_.backward_after(*prologue, places);
    kernels_.backward(x.const_data_ptr(), nullptr, grad.const_data_ptr(), places);
  }

 private:
  const cpu::Activate kernels_;
};

class ScaledConvolution final : public FusedConvolution {
 public:
  using FusedConvolution::FusedConvolution;

 private:
  at::Tensor x_of(const Saved& saved) const override {
    return dense(saved.operands[kNormInput], true);
  }
  std::unique_ptr<InputStep> step_of(const Saved& saved) const override {
    return std::make_unique<ScaleStep>(saved.operands[kNormInput], saved.operands[kScaleOperand]);
  }
  at::Tensor replay_step(const Saved& saved) const override {
    return saved.operands[kNormInput].mul(saved.operands[kScaleOperand]);
  }
};

// Without a step. Like the plain operator, it lets go of its input if the weight is frozen.
class PlainConvolution final : public FusedConvolution {
 public:
  PlainConvolution(const Settings& settings, const at::Tensor& input)
      : FusedConvolution(settings, true), sizes_(input.sizes()), strides_(input.strides()) {}

 private:
  // A stand-in's memory is never touched.
  at::Tensor x_of(const Saved& saved) const override {
    const at::Tensor& input = saved.operands[kNormInput];
    return input.defined()
               ? input
               : empty_strided(c10::fromIntArrayRefSlow(sizes_), c10::fromIntArrayRefSlow(strides_),
                               saved.operands[kConvWeight]);
  }
  void prepare(const at::Tensor& /*x*/, Wanted wanted, Saved& saved) override {
    if (!wanted[kConvWeight]) saved.operands[kNormInput].reset();
  }

  const at::DimVector sizes_, strides_;
};

// Then torch's product would save both too, or nothing is saved at all.
bool may_save_both(const at::Tensor& input, const at::Tensor& scale) {
  return !at::GradMode::is_enabled() || (input.requires_grad() && scale.requires_grad());
}

// As in squeeze-and-excite.
bool scales_each_map(const at::Tensor& input, const at::Tensor& scale) {
  return has_kernels_for(scale) && is_channels_last(input) && scale.dtype() == input.dtype() &&
         scale.dim() == input.dim() && scale.sizes().slice(0, 2) == input.sizes().slice(0, 2) &&
         scale.numel() == input.size(0) * input.size(1);
}

TensorList linked_convolution_operator(const at::Tensor& input, OptionalTensor given_scale,
                                       const at::Tensor& weight, OptionalTensor bias,
                                       c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                       c10::SymIntArrayRef dilation, bool transposed,
                                       c10::SymIntArrayRef output_padding, Index groups,
                                       std::string_view algorithm, bool offers) {
  const Settings settings{stride, padding, dilation, transposed, output_padding, groups, algorithm};
  const bool fuses = has_kernels_for({input, weight, given(bias)}) && !transposed &&
                     input.itemsize() > 2 && !at::autocast::is_autocast_enabled(at::kCPU);
  const at::Tensor scale = given(given_scale);
  if (scale.defined() && fuses && scales_each_map(input, scale) && may_save_both(input, scale)) {
    return run_for_all(c10::make_intrusive<ScaledConvolution>(settings, offers),
                       {input, scale, {}, {}, {}, weight, given(bias)});
  }
  const at::Tensor x = scale.defined() ? activate(input, scale, {}, {}) : input;
  if (!fuses || !offers || !has_kernels_for(x))
    return {convolution(x, weight, given(bias), settings)};
  return run_for_all(c10::make_intrusive<PlainConvolution>(settings, x),
                     {x, {}, {}, {}, {}, weight, given(bias)});
}

at::Tensor scaled_convolution_operator(const at::Tensor& input, const at::Tensor& scale,
                                       const at::Tensor& weight, OptionalTensor bias,
                                       c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                       c10::SymIntArrayRef dilation, bool transposed,
                                       c10::SymIntArrayRef output_padding, Index groups,
                                       std::string_view algorithm) {
  return linked_convolution_operator(input, scale, weight, bias, stride, padding, dilation,
                                     transposed, output_padding, groups, algorithm, false)[0];
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  const std::string arguments =
      "Tensor weight, Tensor? bias, " + std::string(kShapeArguments) + "int groups, str algorithm";
  define(library, "_scaled_convolution(Tensor input, Tensor scale, " + arguments + ") -> Tensor",
         scaled_convolution_operator);
  define(library,
         "_linked_convolution(Tensor input, Tensor? scale, " + arguments +
             ", bool offers) -> Tensor[]",
         linked_convolution_operator);
}

}  // namespace tileconv::aten::fused
