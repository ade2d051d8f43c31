#include "aten/formats.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/ConvUtils.h>

#include <algorithm>

namespace tileconv::aten {
namespace {

bool depends_on_data(const at::Tensor& tensor) {
  const auto unknown = [](const c10::SymInt& value) { return !value.has_hint(); };
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         (std::ranges::any_of(tensor.sym_sizes(), unknown) ||
          std::ranges::any_of(tensor.sym_strides(), unknown));
}

// Whether the strides grow from the channels, through the axes from the last, to the batch.
//
// A compiled graph asserts the strides that were foretold, so what can't be decided is answered as
// suggest_memory_format will answer it for sizes above 1, and not with "contiguous".
bool foretell_channels_last(const at::Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  const auto surely = [](const c10::SymBool& claim) { return TORCH_GUARD_OR_FALSE(claim); };
  if (surely(strides[1].sym_eq(0))) return false;
  for (std::size_t inner = 1, outer = sizes.size() - 1;; inner = outer--) {
    const c10::SymInt& stride = strides[outer == 1 ? 0 : outer];
    const c10::SymInt spanned = strides[inner] * sizes[inner];
    const bool beyond = surely(stride.sym_eq(spanned)) ||
                        (surely(stride.sym_ge(strides[inner])) && !surely(stride.sym_lt(spanned)));
    if (!beyond) return false;
    if (outer == 1) return !surely(spanned.sym_eq(strides[1]));  // One element has no order.
  }
}

at::MemoryFormat format_of(const at::Tensor& tensor) {
  if (tensor.dim() < 4) return at::MemoryFormat::Contiguous;
  if (!depends_on_data(tensor)) return tensor.suggest_memory_format();
  if (!foretell_channels_last(tensor)) return at::MemoryFormat::Contiguous;
  return tensor.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

bool may_be_channels_last(const at::Tensor& tensor) {
  if (tensor.dim() == 3) return tensor.stride(2) / tensor.size(1) >= tensor.stride(1);
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

}  // namespace

at::MemoryFormat our_format(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = format_of(input);
  return format == at::MemoryFormat::Contiguous ? format_of(weight) : format;
}

at::MemoryFormat stock_format(const at::Tensor& input, const at::Tensor& weight,
                              const Settings& settings) {
  // torch runs a 1-D layer as a 2-D one of height 1, on a contiguous copy of its input.
  const bool is_1d = input.dim() == 3;
  const bool copied = is_1d && !input.is_contiguous();
  if ((copied || !may_be_channels_last(input)) && !may_be_channels_last(weight)) {
    return at::MemoryFormat::Contiguous;  // In every backend, and asking takes a microsecond.
  }
  const at::Tensor seen =
      copied ? at::Tensor(at::detail::empty_cpu(input.sizes(), input.scalar_type())) : input;
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      seen, weight, std::nullopt, settings.stride, settings.padding, settings.dilation,
      settings.transposed, settings.output_padding, settings.groups, std::nullopt);
  return at::native::_determine_backend_memory_format(
      is_1d ? seen.unsqueeze(2) : seen, is_1d ? weight.unsqueeze(2) : weight, backend);
}

}  // namespace tileconv::aten
