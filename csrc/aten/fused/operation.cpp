#include "aten/fused/operation.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <functional>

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
  Operand result;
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

// The kernels would read beyond a tensor that a saved-tensor hook has made smaller.
void check_unpacked(const at::Tensor& tensor, c10::IntArrayRef sizes, at::ScalarType type) {
  TORCH_CHECK(!tensor.defined() || (tensor.sizes() == sizes && tensor.scalar_type() == type),
              "a saved tensor of size ", sizes, " and dtype ", type, " came back as one of size ",
              tensor.sizes(), " and dtype ", tensor.scalar_type());
}

TensorList all_results(Operation& operation, const TensorList& operands, Wanted wanted,
                       Saved& saved) {
  const BelowAutograd guard;
  const at::Tensor first = operation.forward(operands, wanted, saved);
  TensorList results = operation.further_results(first);
  results.insert(results.begin(), first);
  if (operation.passes_on()) results.push_back(operands[0].alias());
  return results;
}

}  // namespace

struct Fused : torch::autograd::Function<Fused> {
  // Autograd finds the inputs in `defined`, since it looks into no vector.
  static TensorList forward(AutogradContext* context, at::TensorList /*defined*/,
                            const std::reference_wrapper<const TensorList>& operands,
                            const c10::intrusive_ptr<Record>& record, Wanted wanted) {
    Saved saved{operands};
    TensorList results = all_results(*record->operation, operands, wanted, saved);
    record->result = {0, at::DimVector(results[0].sizes()), results[0].scalar_type()};
    saved.operands.insert(saved.operands.end(), {saved.result, saved.extra});
    context->save_for_backward(std::move(saved.operands));
    context->saved_data["record"] = c10::IValue::make_capsule(record);
    context->set_materialize_grads(false);
    return results;
  }

  static TensorList backward(AutogradContext* context, TensorList upstream) {
    constexpr std::size_t kOtherArguments = 3;
    const auto& record = static_cast<const Record&>(*context->saved_data["record"].toCapsule());
    TensorList by_input(record.defined.size() + kOtherArguments);
    Wanted wanted;
    for (std::size_t input = 0; input < record.defined.size(); ++input) {
      wanted[record.defined[input].place] = context->needs_input_grad(input);
    }
    const Operation& operation = *record.operation;
    at::Tensor passed;
    if (operation.passes_on()) {
      if (wanted[0]) passed = std::move(upstream.back());
      upstream.pop_back();
    }
    const bool has_further =
        std::any_of(upstream.begin() + 1, upstream.end(), std::mem_fn(&at::Tensor::defined));
    // An unused result gives no gradients. Zeros would have optimizers decay the weights.
    if ((!upstream[0].defined() && !has_further) || wanted.none()) {
      by_input[0] = passed;
      return by_input;
    }

    const TensorList all = context->get_saved_variables();
    const Saved saved{{all.begin(), all.end() - 2}, all.end()[-2], all.back(), passed};
    for (const auto& [place, sizes, type] : record.defined)
      check_unpacked(saved.operands[place], sizes, type);
    check_unpacked(saved.result, record.result.sizes, record.result.type);
    TensorList grads;
    if (at::GradMode::is_enabled() || !has_kernels_for(upstream) ||
        !has_kernels_for(saved.operands)) {
      const at::Tensor grad = has_further ? operation.joined(upstream, saved) : upstream[0];
      grads = differentiate_replay(record, grad, saved, wanted);
    } else {
      const BelowAutograd guard;
      grads = has_further ? operation.backward_of_all(upstream, saved, wanted)
                          : operation.backward(upstream[0], saved, wanted);
    }
    if (saved.passed.defined()) grads[0] = grads[0].defined() ? grads[0].add(passed) : passed;
    for (std::size_t input = 0; input < record.defined.size(); ++input) {
      const std::size_t place = record.defined[input].place;
      if (wanted[place]) by_input[input] = std::move(grads.at(place));
    }
    return by_input;
  }
};

TensorList run_for_all(c10::intrusive_ptr<Operation> operation, const TensorList& operands) {
  Wanted wanted;
  for (std::size_t place = 0; place < operands.size(); ++place) {
    wanted[place] = operands[place].defined() && operands[place].requires_grad();
  }
  if (wanted.none() || !at::GradMode::is_enabled()) {
    const KeptResults kept(wants_kept_results(operands[0]));
    Saved unused{operands};
    return all_results(*operation, operands, {}, unused);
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
