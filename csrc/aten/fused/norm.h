// A batch, instance or group norm with its activation, as _norm and _norm_convolution share it.
//
// Their `_linked` forms take and give lists. A convolution's list is its output y, and then what it
// offers to the batch norm that is y's only user:
//
// - The moments of y, if it took them: see cpu/tile/moments.h. They are the first two rows of a
//   tensor with kCoefficients rows, and NaN otherwise.
// - An alias of y, if its backward pass can apply the norm's correction. The norm then gives the
//   gated gradient to the alias, and the correction's coefficients to the moments, in the place of
//   a gradient of y. That one stays free for the terms that create_graph adds.
//
// After those, _linked_norm_convolution may pass on its input: see Operation::passes_on.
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

enum Link : std::uint8_t { kLinkedOutput, kLinkedMoments, kLinkedAlias, kLinks };

// The first operands of its operation. A layer norm has no links.
enum NormOperand : std::uint8_t {
  kNormInput,
  kNormWeight,
  kNormBias,
  kNormMoments,
  kNormAlias,
  kNormOperands
};

// The list of a `_linked` operator, filled up with undefined tensors.
TensorList checked_links(at::TensorList input);

// The operator _linked_norm.
TensorList norm(const TensorList& links, const NormParameters& parameters,
                const NormSettings& settings, const at::Tensor& residual, Activation activation,
                bool twice = false);

// These arguments follow the input in the schemas.
inline constexpr std::string_view kNormArguments =
    "str kind, int groups, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, bool use_input_stats, float momentum, float eps, ";

class NormCall {
 public:
  // Nothing if torch has to run it, or to say what is wrong with it.
  static std::optional<NormCall> plan(const at::Tensor& input, const NormParameters& parameters,
                                      const NormSettings& settings, Activation activation);

  // Its first operands. Links that don't suit it are left out.
  TensorList operands(const TensorList& links, const NormParameters& parameters) const;
  // Keeps the statistics as the extra tensor, and moves the running ones. `x` is dense.
  void take_statistics(const at::Tensor& x, Saved& saved);
  // With the saved statistics.
  cpu::Norm kernels(const Saved& saved) const;
  at::Tensor dense_like_result(const at::Tensor& tensor) const;
  at::Tensor empty_like_result(const at::Tensor& x) const;
  // Whether the convolution before it will apply the correction.
  static bool defers(Wanted wanted) { return wanted[kNormAlias] && wanted[kNormMoments]; }
  // Takes `of_x` as the gradient of x or of its alias, allocates the small ones, and says where all
  // lie.
  static cpu::NormGradients gradients(const at::Tensor& of_x, const Saved& saved, Wanted wanted,
                                      TensorList& grads);
  at::Tensor replay_without_activation(const Saved& saved) const;
  bool channels_last() const { return problem_.shape.channels_last; }
  bool measures() const { return problem_.measures; }
  Activation activation() const { return problem_.activation; }

 private:
  NormSettings settings_;
  cpu::NormProblem problem_;
  at::Tensor running_mean_, running_var_;  // Until they have been used.
};

}  // namespace tileconv::aten::fused
