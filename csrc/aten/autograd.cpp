// Reverse-mode derivatives of any order.
//
// The output and the two gradients are the derivatives of one trilinear form, so the derivatives
// of either operator are calls of the same two operators.
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <bitset>

#include "aten/operators.h"
#include "aten/results.h"

namespace tileconv::aten {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The copy of a Settings that a context keeps.
class SavedSettings {
 public:
  static void save(AutogradContext* context, const Settings& settings) {
    auto& saved = context->saved_data;
    saved.reserve(8);
    saved["stride"] = settings.stride;
    saved["padding"] = settings.padding;
    saved["dilation"] = settings.dilation;
    if (settings.transposed) saved["output_padding"] = settings.output_padding;
    saved["groups"] = settings.groups;
    saved["algorithm"] = settings.algorithm;
  }

  explicit SavedSettings(AutogradContext* context) : saved_(context->saved_data) {}

  Settings view() const {
    return {stride_,
            padding_,
            dilation_,
            transposed_,
            output_padding_,
            saved_.at("groups").toSymInt(),
            saved_.at("algorithm").toStringView()};
  }

 private:
  using List = std::vector<c10::SymInt>;
  List list(const char* name) const { return saved_.at(name).toSymIntVector(); }

  const decltype(AutogradContext::saved_data)& saved_;
  bool transposed_ = saved_.count("output_padding") != 0;
  List stride_ = list("stride");
  List padding_ = list("padding");
  List dilation_ = list("dilation");
  List output_padding_ = transposed_ ? list("output_padding") : List();
};

bool requires_grad(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }
bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

// A C++ Function has no forward mode. The Python package registers one under this key.
constexpr c10::DispatchKeySet kPythonRules(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);

at::Tensor forward_below_autograd(c10::DispatchKeySet keys, const at::Tensor& input,
                                  const at::Tensor& weight, const at::Tensor& bias,
                                  const Settings& settings) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return convolution(input, weight, bias, settings, keys & c10::after_autograd_keyset);
}

Gradients backward_below_autograd(c10::DispatchKeySet keys, const at::Tensor& grad_output,
                                  const at::Tensor& input, const at::Tensor& weight,
                                  const Settings& settings, GradientMask mask) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return convolution_backward(grad_output, input, weight, settings, mask,
                              keys & c10::after_autograd_keyset);
}

}  // namespace

// The input's values serve the weight's gradient alone, and the reverse. So a frozen layer lets go
// of its input, and a first layer of its weight: of those, only the size and layout are kept.
struct Convolution : torch::autograd::Function<Convolution> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Settings& settings, c10::DispatchKeySet keys) {
    at::Tensor output =
        forward_below_autograd(keys, input, weight, bias.value_or(at::Tensor()), settings);
    SavedSettings::save(context, settings);
    context->saved_data["has_bias"] = bias.has_value();
    context->save_for_backward({keep(context, "input", input, weight.requires_grad()),
                                keep(context, "weight", weight, input.requires_grad())});
    context->set_materialize_grads(false);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const at::Tensor& grad_output = upstream[0];
    // An unused output gives no gradients. Zeros would have optimizers decay the weights.
    if (!grad_output.defined()) return {{}, {}, {}, {}, {}};
    const variable_list saved = context->get_saved_variables();
    const GradientMask mask = {
        context->needs_input_grad(kInput), context->needs_input_grad(kWeight),
        context->saved_data["has_bias"].toBool() && context->needs_input_grad(kBias)};
    const auto [by_input, by_weight, by_bias] =
        convolution_backward(grad_output, restore(context, "input", saved[kInput], grad_output),
                             restore(context, "weight", saved[kWeight], grad_output),
                             SavedSettings(context).view(), mask);
    return {by_input, by_weight, by_bias, {}, {}};
  }

 private:
  static at::Tensor keep(AutogradContext* context, const std::string& name,
                         const at::Tensor& tensor, bool values_needed) {
    if (values_needed || tensor.layout() != at::kStrided) return tensor;
    context->saved_data[name] = tensor.sym_sizes();
    context->saved_data[name + "_strides"] = tensor.sym_strides();
    return {};
  }

  // A stand-in's memory is never touched.
  static at::Tensor restore(AutogradContext* context, const std::string& name,
                            const at::Tensor& kept, const at::Tensor& like) {
    if (kept.defined()) return kept;
    return empty_strided(context->saved_data[name].toSymIntVector(),
                         context->saved_data[name + "_strides"].toSymIntVector(), like);
  }
};

// A Function can't return an undefined tensor, so its results are the wanted gradients alone.
struct ConvolutionBackward : torch::autograd::Function<ConvolutionBackward> {
  static constexpr bool is_traceable = true;

  static Gradients spread(const variable_list& wanted, GradientMask mask) {
    Gradients all;
    auto next = wanted.begin();
    for (const Operand operand : {kInput, kWeight, kBias}) {
      if (mask[operand]) all[operand] = *next++;
    }
    return all;
  }

  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const at::Tensor& weight, const at::Tensor& grad_output,
                               const Settings& settings, GradientMask mask,
                               c10::DispatchKeySet keys) {
    variable_list wanted;
    for (at::Tensor& grad :
         backward_below_autograd(keys, grad_output, input, weight, settings, mask)) {
      if (grad.defined()) wanted.push_back(std::move(grad));
    }
    SavedSettings::save(context, settings);
    context->saved_data["mask"] =
        mask[kInput] << kInput | mask[kWeight] << kWeight | mask[kBias] << kBias;
    context->save_for_backward({input, weight, grad_output});
    context->set_materialize_grads(false);
    return wanted;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    constexpr std::size_t kGradOutput = 2;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[kInput], &weight = saved[kWeight];
    const at::Tensor& grad_output = saved[kGradOutput];
    const SavedSettings settings(context);
    const std::bitset<kOperands> made(context->saved_data["mask"].toInt());
    // Each of these has its operand's shape, and takes that operand's place in the form.
    const auto [as_input, as_weight, as_bias] =
        spread(upstream, {made[kInput], made[kWeight], made[kBias]});

    Gradients grads;
    const GradientMask mask = {context->needs_input_grad(kInput) && as_weight.defined(),
                               context->needs_input_grad(kWeight) && as_input.defined(), false};
    if (mask[kInput] || mask[kWeight]) {
      grads = convolution_backward(grad_output, mask[kWeight] ? as_input : input,
                                   mask[kInput] ? as_weight : weight, settings.view(), mask);
    }

    at::Tensor sum;
    const auto add = [&sum](const at::Tensor& term) { sum = sum.defined() ? sum + term : term; };
    if (context->needs_input_grad(kGradOutput)) {
      if (as_input.defined()) add(convolution(as_input, weight, {}, settings.view()));
      if (as_weight.defined()) add(convolution(input, as_weight, {}, settings.view()));
      if (as_bias.defined()) {
        c10::SymDimVector shape(grad_output.dim(), 1);
        shape[1] = as_bias.sym_size(0);
        add(as_bias.reshape_symint(shape).expand_as(grad_output));
      }
    }
    return {grads[kInput], grads[kWeight], sum, {}, {}, {}};
  }
};

namespace {

at::Tensor forward_with_autograd(c10::DispatchKeySet keys, const at::Tensor& input,
                                 const at::Tensor& weight, const at::Tensor& bias,
                                 const Settings& settings) {
  if (has_tangent(input) || has_tangent(weight) || has_tangent(bias)) {
    return convolution(input, weight, bias, settings, kPythonRules);
  }
  if (at::GradMode::is_enabled() &&
      (requires_grad(input) || requires_grad(weight) || requires_grad(bias))) {
    return Convolution::apply(input, weight, bias.defined() ? std::optional(bias) : std::nullopt,
                              settings, keys);
  }
  return forward_below_autograd(keys, input, weight, bias, settings);
}

Gradients backward_with_autograd(c10::DispatchKeySet keys, const at::Tensor& grad_output,
                                 const at::Tensor& input, const at::Tensor& weight,
                                 const Settings& settings, GradientMask mask) {
  if (has_tangent(grad_output) || has_tangent(input) || has_tangent(weight)) {
    return convolution_backward(grad_output, input, weight, settings, mask, kPythonRules);
  }
  if (at::GradMode::is_enabled() &&
      (requires_grad(grad_output) || requires_grad(input) || requires_grad(weight))) {
    return ConvolutionBackward::spread(
        ConvolutionBackward::apply(input, weight, grad_output, settings, mask, keys), mask);
  }
  return backward_below_autograd(keys, grad_output, input, weight, settings, mask);
}

}  // namespace

TORCH_LIBRARY_IMPL(tileconv, Autograd, library) {
  library.impl("convolution", TORCH_FN(forward_kernel<forward_with_autograd>));
  library.impl("convolution_backward", TORCH_FN(backward_kernel<backward_with_autograd>));
}

}  // namespace tileconv::aten
