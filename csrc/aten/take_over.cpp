#include "aten/take_over.h"

#include <ATen/ops/_convolution_native.h>
#include <ATen/ops/convolution_backward_native.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <mutex>

#include "aten/formats.h"
#include "aten/operators.h"
#include "aten/passes.h"

namespace tileconv::aten {
namespace {

thread_local Algorithm thread_algorithm = Algorithm::automatic;

// The geometry that `check` returns, with torch's layouts. Nothing if torch is to have the call.
template <typename Check>
std::optional<Geometry> claim(const at::Tensor& input, const at::Tensor& weight,
                              const Settings& settings, const Check& check) {
  // torch runs no kernel for these. Without channels its output has another shape than ours. It
  // refuses complex tensors and pairs of padding, which a stock model must not come to rely on.
  if (input.numel() == 0 || weight.numel() == 0 || input.is_complex() ||
      std::ssize(settings.padding) > weight.dim() - 2) {
    return std::nullopt;
  }
  const Algorithm algorithm = on_cpu(thread_algorithm);
  const bool may_hand_over = algorithm == Algorithm::automatic;
  if (may_hand_over && !has_kernels(input.scalar_type())) return std::nullopt;

  std::optional<Geometry> geometry;
  try {
    geometry = check();
  } catch (const c10::Error&) {
    // Programs know torch's messages, and some of its backends accept more than we do.
    if (may_hand_over) return std::nullopt;
    throw;
  }
  geometry->algorithm = algorithm;
  geometry->gradient_format = geometry->output_format = stock_format(input, weight, settings);
  return geometry;
}

// A hand-over calls torch's kernel directly, since the dispatcher would lead back here.
at::Tensor forward_for_torch(const at::Tensor& input, const at::Tensor& weight,
                             const std::optional<at::Tensor>& optional_bias,
                             c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                             c10::SymIntArrayRef dilation, bool transposed,
                             c10::SymIntArrayRef output_padding, c10::SymInt groups, bool benchmark,
                             bool deterministic, bool cudnn_enabled, bool allow_tf32) {
  const Settings settings{stride, padding, dilation, transposed, output_padding, groups};
  const at::Tensor bias = optional_bias.value_or(at::Tensor());
  const auto check = [&] { return check_arguments(input, weight, bias, settings); };
  if (const auto geometry = claim(input, weight, settings, check)) {
    RECORD_FUNCTION("tileconv::enabled_forward", c10::ArrayRef<const c10::IValue>());
    return run_real_forward(input, weight, bias, *geometry);
  }
  return at::native::_convolution(input, weight, optional_bias, C10_AS_INTARRAYREF_SLOW(stride),
                                  C10_AS_INTARRAYREF_SLOW(padding),
                                  C10_AS_INTARRAYREF_SLOW(dilation), transposed,
                                  C10_AS_INTARRAYREF_SLOW(output_padding), groups.expect_int(),
                                  benchmark, deterministic, cudnn_enabled, allow_tf32);
}

GradientTuple backward_for_torch(const at::Tensor& grad_output, const at::Tensor& input,
                                 const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                                 c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                 c10::SymIntArrayRef dilation, bool transposed,
                                 c10::SymIntArrayRef output_padding, c10::SymInt groups,
                                 GradientMask mask) {
  const Settings settings{stride, padding, dilation, transposed, output_padding, groups};
  const auto check = [&] { return check_backward_arguments(grad_output, input, weight, settings); };
  if (const auto geometry = claim(input, weight, settings, check)) {
    RECORD_FUNCTION("tileconv::enabled_backward", c10::ArrayRef<const c10::IValue>());
    return std::tuple_cat(run_real_backward(grad_output, input, weight, *geometry, mask));
  }
  at::OptionalIntArrayRef plain_bias_sizes;
  if (bias_sizes) plain_bias_sizes = C10_AS_INTARRAYREF_SLOW(*bias_sizes);
  return at::native::convolution_backward(
      grad_output, input, weight, plain_bias_sizes, C10_AS_INTARRAYREF_SLOW(stride),
      C10_AS_INTARRAYREF_SLOW(padding), C10_AS_INTARRAYREF_SLOW(dilation), transposed,
      C10_AS_INTARRAYREF_SLOW(output_padding), groups.expect_int(), mask);
}

// The dispatcher's readers take no lock, so another thread may see half of a changed entry. That is
// harmless as long as these kernels are like torch's: free of state, and with SymInt signatures.
void register_kernels(torch::Library& library) {
  // aten::convolution calls this. It must stay torch's: a trace records the inner call alone.
  library.impl("_convolution", TORCH_FN(forward_for_torch));
  library.impl("convolution_backward", TORCH_FN(backward_for_torch));
}

}  // namespace

void take_over(std::optional<std::string_view> algorithm) {
  static std::mutex mutex;
  static std::optional<torch::Library> library;
  const std::lock_guard lock(mutex);
  if (!algorithm) library.reset();
  set_cpu_algorithm(parse_algorithm(algorithm.value_or("auto")));
  if (algorithm && !library) {
    register_kernels(
        library.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__));
  }
}

void set_thread_algorithm(std::string_view algorithm) {
  thread_algorithm = parse_algorithm(algorithm);
}

}  // namespace tileconv::aten
