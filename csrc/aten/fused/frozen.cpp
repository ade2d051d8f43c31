// The operators of frozen models. Their weights and biases are constants, so each weight carries
// its layer's plans and its packed copy along, until it dies. A saved model needs only the tensors.
#include <ATen/ops/linear.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <mutex>

#include "aten/fused/norm.h"
#include "aten/fused/tensors.h"
#include "aten/operators.h"
#include "aten/passes.h"
#include "cpu/frozen/layer.h"
#include "cpu/frozen/memory.h"
#include "cpu/kernels/isa.h"
#include "cpu/runtime/trace.h"

namespace tileconv::aten::fused {
namespace {

// Tells whether a tensor is still the one that was packed.
struct Stamp {
  explicit Stamp(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    storage = tensor.storage().unsafeGetStorageImpl();
    data = tensor.const_data_ptr();
    version = tensor.is_inference() ? 0 : tensor._version();
  }
  bool operator==(const Stamp&) const = default;

  const void *storage = nullptr, *data = nullptr;
  Index version = 0;
};

struct KeptLayer final : c10::BackendMeta {
  KeptLayer(const at::Tensor& weight, const at::Tensor& bias) : of_weight(weight), of_bias(bias) {
    if (bias.defined()) bias_storage = bias.storage();
  }

  const Stamp of_weight, of_bias;
  c10::Storage bias_storage;  // So that no other bias can take its address.
  cpu::FrozenLayer layer;
};

c10::intrusive_ptr<KeptLayer> kept_layer(const at::Tensor& weight, const at::Tensor& bias) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::TensorImpl& holder = *weight.unsafeGetTensorImpl();
  auto kept =
      c10::dynamic_intrusive_pointer_cast<KeptLayer>(holder.get_backend_meta_intrusive_ptr());
  if (!kept || kept->of_weight != Stamp(weight) || kept->of_bias != Stamp(bias)) {
    kept = c10::make_intrusive<KeptLayer>(weight, bias);
    holder.set_backend_meta(kept);
  }
  return kept;
}

void refuse_gradients(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || !((tensor.requires_grad() && at::GradMode::is_enabled()) ||
                                       tensor._fw_grad(/*level=*/0).defined()),
                "a frozen model has no gradients, but a tensor of size ", tensor.sym_sizes(),
                " requires one: detach the input, or use the model that it was frozen from");
  }
}

// The weights have the type that autocast chose when they were frozen.
struct FrozenCall {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  KeptResults kept_results{true};
};

cpu::Options options_for(Algorithm algorithm) { return {.algorithm = on_cpu(algorithm)}; }

at::Tensor empty_output_of(const Geometry& geometry, const at::Tensor& input) {
  return empty_result(C10_AS_INTARRAYREF_SLOW(geometry.output_sizes), input.scalar_type(), true);
}

at::Tensor with_channels_side_by_side(const at::Tensor& tensor) {
  return tensor.movedim(1, -1).contiguous().movedim(-1, 1);
}

// A residual that broadcasts, and anything after a 16-bit result, gets a pass of its own.
at::Tensor run_layer(cpu::FrozenPass pass, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& output, const at::Tensor& residual, bool channels_last,
                     const cpu::Options& options) {
  const Activation activation = pass.activation;
  const bool in_store =
      output.itemsize() > 2 && (!residual.defined() || (residual.sizes() == output.sizes() &&
                                                        residual.dtype() == output.dtype()));
  const at::Tensor dense_bias = dense(bias);
  const at::Tensor added = in_store ? dense(residual, channels_last) : at::Tensor();
  pass.operands.read.w = data_or_null(weight);
  pass.operands.read.bias = data_or_null(dense_bias);
  pass.residual = data_or_null(added);
  if (!in_store) pass.activation = {};
  kept_layer(weight, bias)->layer.run(pass, options, thread_count());
  const bool is_done = in_store || (!residual.defined() && activation.kind == ActivationKind::none);
  return is_done ? output : activate(output, {}, residual, activation);
}

at::Tensor convolve_frozen(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const at::Tensor& residual,
                           const Settings& settings, Activation activation,
                           bool residual_is_spare = false) {
  refuse_gradients({input, weight, bias, residual});
  const FrozenCall call;
  if (!has_kernels_for({input, weight, bias, residual})) {
    return with_channels_side_by_side(
        torch_activate(convolution(input, weight, bias, settings), {}, residual, activation));
  }
  const Geometry geometry = check_arguments(input, weight, bias, settings);
  at::Tensor output = empty_output_of(geometry, input);
  cpu::FrozenPass pass{.problem = problem_of(input, weight, output, geometry),
                       .pass = settings.transposed ? Pass::input_gradient : Pass::forward,
                       .activation = activation};
  // A result in the residual's place passes through the caches once, and not twice.
  if (residual_is_spare && residual.dtype() == output.dtype() &&
      residual.sizes() == output.sizes() && residual.strides() == output.strides() &&
      cpu::may_overwrite_residual(cpu::kernels_for("", pass.problem.dtype), pass)) {
    cpu::note("residual overwritten");
    output = residual;
  }
  auto& [read, written] = pass.operands;
  (settings.transposed ? read.y : read.x) = data_or_null(input);
  (settings.transposed ? written.x : written.y) = output.mutable_data_ptr();
  return run_layer(pass, weight, bias, output, residual, true, options_for(geometry.algorithm));
}

c10::SymIntArrayRef sizes_of(c10::IntArrayRef values) { return c10::fromIntArrayRefSlow(values); }

at::Tensor frozen_convolution(const at::Tensor& input, const at::Tensor& weight,
                              OptionalTensor bias, OptionalTensor residual,
                              std::string_view activation, double slope, c10::IntArrayRef stride,
                              c10::IntArrayRef padding, c10::IntArrayRef dilation, bool transposed,
                              c10::IntArrayRef output_padding, Index groups,
                              std::string_view algorithm) {
  // Python, a chain and TorchScript all hold a second reference to a tensor that they still need.
  // Any other caller must too.
  const bool residual_is_spare = residual && residual->defined() && is_last_use_of_kept(*residual);
  return convolve_frozen(input, weight, given(bias), given(residual),
                         {sizes_of(stride), sizes_of(padding), sizes_of(dilation), transposed,
                          sizes_of(output_padding), groups, algorithm},
                         parse_activation(activation, slope), residual_is_spare);
}

// A pointwise layer, and a depthwise one on its result.
at::Tensor frozen_expansion(const at::Tensor& input, const at::Tensor& first_weight,
                            OptionalTensor first_bias, std::string_view first_activation,
                            double first_slope, const at::Tensor& weight, OptionalTensor bias,
                            std::string_view activation, double slope, c10::IntArrayRef stride,
                            c10::IntArrayRef padding, std::string_view algorithm) {
  TORCH_CHECK(first_weight.dim() == 4 && first_weight.size(2) * first_weight.size(3) == 1,
              "first_weight must be that of a 1x1 layer, but has size ", first_weight.sym_sizes());
  const c10::SymInt zero = 0, one = 1;
  const Settings pointwise{.stride = one, .padding = zero, .dilation = one, .algorithm = algorithm};
  const Settings depthwise{.stride = sizes_of(stride),
                           .padding = sizes_of(padding),
                           .dilation = one,
                           .groups = first_weight.size(0),
                           .algorithm = algorithm};
  cpu::FrozenPass first{.activation = parse_activation(first_activation, first_slope)};
  cpu::FrozenPass second{.activation = parse_activation(activation, slope)};
  const TensorList operands = {input, first_weight, given(first_bias), weight, given(bias)};
  refuse_gradients(operands);
  const FrozenCall call;
  if (has_kernels_for(operands)) {
    const Geometry of_first = check_arguments(input, first_weight, given(first_bias), pointwise);
    // It has the sizes of the first result, and is never read.
    const at::Tensor expanded = input.as_strided_symint(of_first.output_sizes, {0, 0, 0, 0});
    const Geometry geometry = check_arguments(expanded, weight, given(bias), depthwise);
    at::Tensor output = empty_output_of(geometry, input);
    const at::Tensor biases[] = {dense(given(first_bias)), dense(given(bias))};
    first.problem = problem_of(input, first_weight, expanded, of_first);
    first.operands = {{.x = data_or_null(input),
                       .w = data_or_null(first_weight),
                       .bias = data_or_null(biases[0])}};
    second.problem = problem_of(expanded, weight, output, geometry);
    second.operands = {{.w = data_or_null(weight), .bias = data_or_null(biases[1])},
                       {.y = output.mutable_data_ptr()}};
    if (kept_layer(weight, given(bias))
            ->layer.run_expansion(kept_layer(first_weight, given(first_bias))->layer, first, second,
                                  options_for(geometry.algorithm), thread_count())) {
      return output;
    }
  }
  const at::Tensor expanded =
      convolve_frozen(input, first_weight, given(first_bias), {}, pointwise, first.activation);
  return convolve_frozen(expanded, weight, given(bias), {}, depthwise, second.activation);
}

at::Tensor frozen_linear(const at::Tensor& input, const at::Tensor& weight, OptionalTensor bias,
                         OptionalTensor residual, std::string_view name, double slope) {
  const Activation activation = parse_activation(name, slope);
  const TensorList operands = {input, weight, given(bias), given(residual)};
  refuse_gradients(operands);
  const FrozenCall call;
  if (!has_kernels_for(operands) || !is_plain_linear(input, weight, given(bias)))
    return torch_activate(at::linear(input, weight, bias), {}, given(residual), activation);
  const at::Tensor rows = dense(input);
  const Index outputs = weight.size(0), inputs = weight.size(1), count = rows.numel() / inputs;
  at::DimVector sizes(input.sizes());
  sizes.back() = outputs;
  const at::Tensor output = empty_result(sizes, input.scalar_type());
  const cpu::FrozenPass pass{
      .problem = {.dtype = dtype_of(input),
                  .in_channels = inputs,
                  .out_channels = outputs,
                  .axes = {{{}, {}, {.input = count, .output = count}}},
                  .x = {.channel = 1, .space = {0, 0, inputs}},
                  .w = {.out = weight.stride(0), .in = weight.stride(1)},
                  .y = {.channel = 1, .space = {0, 0, outputs}}},
      .operands = {{.x = data_or_null(rows)}, {.y = output.mutable_data_ptr()}},
      .activation = activation};
  return run_layer(pass, weight, given(bias), output, given(residual), false,
                   {.algorithm = Algorithm::direct});
}

// For tests.
std::tuple<Index, Index> frozen_memory() {
  return {cpu::frozen_weight_bytes(), cpu::idle_kept_bytes()};
}

}  // namespace

// Saved models hold these schemas, so they may only ever gain arguments with defaults.
TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library,
         "_frozen_convolution(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, "
         "str activation, float slope, int[] stride, int[] padding, int[] dilation, "
         "bool transposed, int[] output_padding, int groups, str algorithm) -> Tensor",
         frozen_convolution);
  define(library,
         "_frozen_expansion(Tensor input, Tensor first_weight, Tensor? first_bias, "
         "str first_activation, float first_slope, Tensor weight, Tensor? bias, str activation, "
         "float slope, int[] stride, int[] padding, str algorithm) -> Tensor",
         frozen_expansion);
  define(library,
         "_frozen_linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, "
         "str activation, float slope) -> Tensor",
         frozen_linear);
  library.def("_frozen_memory() -> (int packed_bytes, int idle_bytes)", frozen_memory);
}

}  // namespace tileconv::aten::fused
