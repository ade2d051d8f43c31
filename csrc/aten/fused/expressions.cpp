#include "aten/fused/expressions.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/instance_norm.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/threshold_backward.h>

namespace tileconv::aten::fused {
namespace {

at::Tensor torch_activation(const at::Tensor& input, Activation activation) {
  if (activation.kind == ActivationKind::none) return input;
  const ActivationFacts& facts = kActivationFacts[static_cast<int>(activation.kind)];
  const std::string name =
      c10::str("aten::", facts.torch_name != nullptr ? facts.torch_name : facts.name);
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  const std::vector<c10::Argument>& parameters = handle.schema().arguments();
  std::vector<c10::IValue> stack = {input};
  if (parameters.size() > 1 && parameters[1].type()->kind() == c10::TypeKind::NumberType)
    stack.emplace_back(activation.slope);
  if (facts.torch_mode != nullptr) stack.emplace_back(facts.torch_mode);
  while (stack.size() < parameters.size())
    stack.push_back(parameters[stack.size()].default_value().value());
  handle.callBoxed(stack);
  return std::move(stack.front()).toTensor();
}

}  // namespace

Activation parse_activation(std::string_view name, double slope) {
  for (int kind = 0; kind < kActivationKinds; ++kind) {
    if (kActivationFacts[kind].name == name) return {static_cast<ActivationKind>(kind), slope};
  }
  std::string names;
  for (const ActivationFacts& known : kActivationFacts) {
    names.append(names.empty() ? "" : ", ").append(known.name);
  }
  C10_THROW_ERROR(ValueError,
                  c10::str("activation must be one of ", names, ", but got '", name, "'"));
}

NormKind parse_norm_kind(std::string_view name) {
  if (name == "batch") return NormKind::batch;
  if (name == "instance") return NormKind::instance;
  TORCH_CHECK_VALUE(name == "group", "kind must be one of batch, instance, group, but got '", name,
                    "'");
  return NormKind::group;
}

void check_as_functional(const at::Tensor& input, const NormSettings& settings) {
  constexpr auto kOneValue =
      "Expected more than 1 value per channel when training, got input size ";
  const c10::SymIntArrayRef sizes = input.sym_sizes();
  c10::SymInt values = 1;
  for (std::size_t axis = 2; axis < sizes.size(); ++axis) values *= sizes[axis];
  if (settings.kind == NormKind::instance) {
    TORCH_CHECK_VALUE(!settings.use_input_stats || values != 1,
                      "Expected more than 1 spatial element when training, got input size "
                      "torch.Size(",
                      sizes, ")");
  } else if (settings.kind == NormKind::batch) {
    TORCH_CHECK_VALUE(!settings.use_input_stats || values * input.sym_size(0) != 1, kOneValue,
                      "torch.Size(", sizes, ")");
    TORCH_CHECK_VALUE(!(settings.use_input_stats && settings.eps <= 0),
                      "batch_norm eps must be positive during training, but got ", settings.eps);
    TORCH_CHECK_VALUE(!(settings.eps < 0), "batch_norm eps must be non-negative, but got ",
                      settings.eps);
  } else {
    TORCH_CHECK(input.dim() >= 2, "Expected at least 2 dimensions for input tensor but received ",
                input.dim());
    TORCH_CHECK_VALUE(settings.groups != 0, "groups must be positive, but got 0");
    TORCH_CHECK_VALUE(sizes[0] * sizes[1] / settings.groups * values != 1, kOneValue, sizes, " in ",
                      settings.groups, " groups");
  }
}

at::Tensor torch_norm(const at::Tensor& input, const NormParameters& parameters,
                      const NormSettings& settings) {
  const auto& [weight, bias, mean, variance] = parameters;
  const bool cudnn = at::globalContext().userEnabledCuDNN();
  const bool on_cpu = input.is_cpu() && input.layout() == at::kStrided && !input.is_nested();
  if (settings.kind == NormKind::group) {
    // On channels-last, torch's CPU kernel loses digits, and its forward mode fails.
    return at::group_norm(on_cpu ? input.contiguous() : input, settings.groups, weight, bias,
                          settings.eps, cudnn);
  }
  // With one sample, torch's CPU backward can mistake a channels-last tensor for a contiguous one.
  // The flat view makes the gradient contiguous too.
  const bool reorders = on_cpu && input.dim() > 0 && input.sym_size(0).maybe_as_int() == 1;
  const auto norm = settings.kind == NormKind::batch ? at::batch_norm : at::instance_norm;
  const at::Tensor result =
      norm(reorders ? input.contiguous() : input, weight, bias, mean, variance,
           settings.use_input_stats, settings.momentum, settings.eps, cudnn);
  return reorders ? result.flatten().view_symint(result.sym_sizes()) : result;
}

at::Tensor torch_activate(at::Tensor input, const at::Tensor& scale, const at::Tensor& residual,
                          Activation activation) {
  if (scale.defined()) input = input.mul(scale);
  if (residual.defined()) input = input.add(residual);
  return torch_activation(input, activation);
}

at::Tensor replay_activate(const at::Tensor& input, const at::Tensor& scale,
                           const at::Tensor& residual, Activation activation,
                           const at::Tensor& result) {
  if (!result.defined()) return torch_activate(input, scale, residual, activation);
  // These multiply by the derivative.
  const at::Tensor sum = torch_activate(input, scale, residual, {});
  return activation.kind == ActivationKind::relu ? at::threshold_backward(sum, result.detach(), 0)
                                                 : at::sigmoid_backward(sum, result);
}

}  // namespace tileconv::aten::fused
