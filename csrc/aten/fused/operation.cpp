#include "aten/fused/operation.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "aten/fused/tensors.h"
#include "aten/passes.h"

namespace tileconv::aten::fused {
namespace {

using torch::autograd::AutogradContext;

struct BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
};

bool is_readable(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      (type != at::kFloat && type != at::kDouble && type != at::kBFloat16 && type != at::kHalf) ||
      at::isTensorSubclassLike(tensor) || tensor.is_neg() || tensor._is_zerotensor() ||
      tensor._fw_grad(/*level=*/0).defined() || tensor.numel() == 0) {
    return false;
  }
  check_storage(tensor);
  return true;
}

// An Operation, and what its node has to know of the operands.
struct Record : torch::CustomClassHolder {
  struct Operand {
    std::size_t place;
    at::DimVector sizes;
    at::ScalarType type;
  };
  c10::intrusive_ptr<Operation> operation;
  c10::SmallVector<Operand, 6> defined;  // The node's inputs.
};

TensorList differentiate_replay(const Record& record, const at::Tensor& grad, Saved saved,
                                Wanted wanted) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_grad(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  TensorList variables;
  for (const auto& [place, sizes, type] : record.defined) {
    at::Tensor& operand = saved.operands[place];
    if (!operand.defined()) operand = at::zeros({}, type).set_requires_grad(true).expand(sizes);
    if (!wanted[place]) continue;
    // One operand may be another, or be computed from it. An alias has no uses but the replay's.
    operand = operand.alias();
    variables.push_back(operand);
  }
  const TensorList found =
      torch::autograd::grad({record.operation->replay(saved)}, variables, {grad},
                            /*retain_graph=*/create_graph, create_graph, /*allow_unused=*/true);
  TensorList grads(saved.operands.size());
  auto next = found.begin();
  for (std::size_t place = 0; place < grads.size(); ++place) {
    if (wanted[place]) grads[place] = *next++;
  }
  return grads;
}

}  // namespace

struct Fused : torch::autograd::Function<Fused> {
  // Autograd finds the inputs in `defined`, since it looks into no vector.
  static at::Tensor forward(AutogradContext* context, at::TensorList /*defined*/,
                            const std::reference_wrapper<const TensorList>& operands,
                            const c10::intrusive_ptr<Record>& record, Wanted wanted) {
    Saved saved{operands};
    at::Tensor result;
    {
      const BelowAutograd guard;
      result = record->operation->forward(operands, wanted, saved);
    }
    saved.operands.insert(saved.operands.end(), {saved.result, saved.extra});
    context->save_for_backward(std::move(saved.operands));
    context->saved_data["record"] = c10::IValue::make_capsule(record);
    context->set_materialize_grads(false);
    return result;
  }

  static TensorList backward(AutogradContext* context, const TensorList& upstream) {
    constexpr std::size_t kOtherArguments = 3;
    const auto& record = static_cast<const Record&>(*context->saved_data["record"].toCapsule());
    TensorList by_input(record.defined.size() + kOtherArguments);
    Wanted wanted;
    for (std::size_t input = 0; input < record.defined.size(); ++input) {
      wanted[record.defined[input].place] = context->needs_input_grad(input);
    }
    const at::Tensor& grad = upstream[0];
    // An unused result gives no gradients. Zeros would have optimizers decay the weights.
    if (!grad.defined() || wanted.none()) return by_input;

    const TensorList all = context->get_saved_variables();
    const Saved saved{{all.begin(), all.end() - 2}, all.end()[-2], all.back()};
    TensorList grads;
    if (at::GradMode::is_enabled() || !has_kernels_for(grad) || !has_kernels_for(saved.operands)) {
      grads = differentiate_replay(record, grad, saved, wanted);
    } else {
      const BelowAutograd guard;
      grads = record.operation->backward(grad, saved, wanted);
    }
    for (std::size_t input = 0; input < record.defined.size(); ++input) {
      const std::size_t place = record.defined[input].place;
      if (wanted[place]) by_input[input] = std::move(grads.at(place));
    }
    return by_input;
  }
};

at::Tensor run(c10::intrusive_ptr<Operation> operation, const TensorList& operands) {
  Wanted wanted;
  for (std::size_t place = 0; place < operands.size(); ++place) {
    wanted[place] = operands[place].defined() && operands[place].requires_grad();
  }
  if (wanted.none() || !at::GradMode::is_enabled()) {
    const BelowAutograd guard;
    const KeptResults kept(wants_kept_results(operands[0]));
    Saved unused{operands};
    return operation->forward(operands, {}, unused);
  }
  const auto record = c10::make_intrusive<Record>();
  record->operation = std::move(operation);
  TensorList defined;
  for (std::size_t place = 0; place < operands.size(); ++place) {
    const at::Tensor& operand = operands[place];
    if (!operand.defined()) continue;
    defined.push_back(operand);
    record->defined.push_back({place, at::DimVector(operand.sizes()), operand.scalar_type()});
  }
  return Fused::apply(at::TensorList(defined), std::cref(operands), record, wanted);
}

bool has_kernels_for(at::TensorList tensors) {
  return !c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
           return !tensor.defined() || is_readable(tensor);
         });
}

at::Tensor autocast_to_lower_precision(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const c10::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) {
    return tensor;
  }
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

}  // namespace tileconv::aten::fused
