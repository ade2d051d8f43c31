// The norms and activations as torch computes them: what our kernels must equal, and what runs
// where they don't.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "core/activation.h"

namespace tileconv::aten::fused {

enum class NormKind : std::uint8_t { batch, instance, group };

struct NormSettings {
  NormKind kind;
  std::int64_t groups;
  bool use_input_stats;
  double momentum, eps;
};

// Any of them may be undefined.
struct NormParameters {
  at::Tensor weight, bias, running_mean, running_var;
};

Activation parse_activation(std::string_view name, double slope);
NormKind parse_norm_kind(std::string_view name);

// Throws what torch.nn.functional throws before it calls an operator.
void check_as_functional(const at::Tensor& input, const NormSettings& settings);

at::Tensor torch_norm(const at::Tensor& input, const NormParameters& parameters,
                      const NormSettings& settings);

// activation(input * scale + residual), without those two where they are undefined.
at::Tensor torch_activate(at::Tensor input, const at::Tensor& scale, const at::Tensor& residual,
                          Activation activation);

// Has the same gradients. If the `result` of a ReLU or a sigmoid is given, they follow from that,
// and the values of the other tensors count only as factors.
at::Tensor replay_activate(const at::Tensor& input, const at::Tensor& scale,
                           const at::Tensor& residual, Activation activation,
                           const at::Tensor& result);

}  // namespace tileconv::aten::fused
