// The operator _padded_convolution. Our convolution pads the two ends of an axis apart, in place.
#include <ATen/ops/constant_pad_nd.h>

#include "aten/fused/operation.h"
#include "aten/operators.h"

namespace tileconv::aten::fused {
namespace {

at::Tensor padded_convolution(const at::Tensor& input, const at::Tensor& weight,
                              const std::optional<at::Tensor>& bias, c10::IntArrayRef stride,
                              c10::IntArrayRef before, c10::IntArrayRef after,
                              c10::IntArrayRef dilation, Index groups, std::string_view algorithm) {
  const Index rank = weight.dim() - 2;
  TORCH_CHECK_VALUE(std::ssize(before) == rank && std::ssize(after) == rank,
                    "before and after must have an entry for each spatial axis of weight of size ",
                    weight.sym_sizes(), ", but got before=", before, " and after=", after);
  c10::SymDimVector padding, last_axis_first;
  bool needs_copy = input.sym_numel() == 0;  // The zeros may be all that there is to convolve.
  for (Index a = 0; a < rank; ++a) {
    padding.append({before[a], after[a]});
    last_axis_first.insert(last_axis_first.begin(), {before[a], after[a]});
    needs_copy |= before[a] < 0 || after[a] < 0;  // That crops.
  }
  const at::Tensor padded = needs_copy ? at::constant_pad_nd_symint(input, last_axis_first) : input;
  if (needs_copy) padding.assign(1, 0);
  const bool is_batched = input.dim() != rank + 1;
  const at::Tensor output =
      convolution(is_batched ? padded : padded.unsqueeze(0), weight, bias.value_or(at::Tensor()),
                  {.stride = c10::fromIntArrayRefSlow(stride),
                   .padding = padding,
                   .dilation = c10::fromIntArrayRefSlow(dilation),
                   .groups = groups,
                   .algorithm = algorithm});
  return is_batched ? output : output.squeeze(0);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library,
         "_padded_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, "
         "int[] before, int[] after, int[] dilation, int groups, str algorithm) -> Tensor",
         padded_convolution);
}

}  // namespace tileconv::aten::fused
