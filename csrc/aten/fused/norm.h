// A batch, instance or group norm with its activation, as _norm and _norm_convolution share it.
#pragma once

#include "aten/fused/expressions.h"
#include "aten/fused/operation.h"
#include "cpu/norm/norm.h"

namespace tileconv::aten::fused {

using OptionalTensor = const std::optional<at::Tensor>&;
inline at::Tensor given(OptionalTensor tensor) { return tensor.value_or(at::Tensor()); }

// Null for an undefined tensor.
cpu::Address address_of(const at::Tensor& tensor);
// Whether our kernels take these parameters with this input: they all have its type, or are all
// float32 beside a 16-bit input.
bool have_suitable_types(const at::Tensor& input, at::TensorList parameters);

// The operator _activate. Its residual and its scale may be undefined.
at::Tensor activate(const at::Tensor& input, const at::Tensor& scale, const at::Tensor& residual,
                    Activation activation);

// The first operands of its operation.
enum NormOperand : std::uint8_t { kNormInput, kNormWeight, kNormBias, kNormOperands };

class NormCall {
 public:
  // Nothing if torch has to run it, or to say what is wrong with it.
  static std::optional<NormCall> plan(const at::Tensor& input, const NormParameters& parameters,
                                      const NormSettings& settings, Activation activation);

  // Keeps the statistics as the extra tensor, and moves the running ones. `x` is dense.
  void take_statistics(const at::Tensor& x, Saved& saved);
  // With the saved statistics.
  cpu::Norm kernels(const Saved& saved) const;
  at::Tensor dense_like_result(const at::Tensor& tensor) const;
  at::Tensor empty_like_result(const at::Tensor& x) const;
  // Allocates the gradients of the weight and the bias, and says where all three lie.
  static cpu::NormGradients gradients(const Saved& saved, Wanted wanted, TensorList& grads);
  at::Tensor replay_without_activation(const Saved& saved) const;
  // Whether a convolution might apply it on the way. Its plan has the last word.
  bool may_be_prologue() const {
    const cpu::ChannelShape& shape = problem_.shape;
    return shape.channels_last && !shape.per_sample && element_bytes(shape.dtype) > 2;
  }
  Activation activation() const { return problem_.activation; }

 private:
  NormSettings settings_;
  cpu::NormProblem problem_;
  at::Tensor running_mean_, running_var_;  // Until they have been used.
};

}  // namespace tileconv::aten::fused
