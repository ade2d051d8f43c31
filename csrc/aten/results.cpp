#include "aten/results.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

namespace tileconv::aten {
namespace {

// Under use_deterministic_algorithms, torch's operators fill new memory with NaN, which can take
// as long as the pass that then writes all of it. So they serve only where a tracer, a subclass or
// another device has to see the call.
bool allocates_directly(const at::Tensor& like) {
  return !at::isTensorSubclassLike(like) && like.is_cpu() && like.layout() == at::kStrided;
}

at::Tensor empty_in_format(c10::SymIntArrayRef sizes, at::MemoryFormat format,
                           const at::Tensor& like) {
  if (sizes.size() == 3 && format == at::MemoryFormat::ChannelsLast) {
    return empty_strided(sizes, {sizes[1] * sizes[2], 1, sizes[1]}, like);
  }
  if (!allocates_directly(like)) return at::empty_symint(sizes, like.options(), format);
  return at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), like.scalar_type(),
                               /*pin_memory=*/false, format);
}

at::Tensor empty_gradient(const at::Tensor& operand, std::optional<at::MemoryFormat> format) {
  if (format) return empty_in_format(operand.sym_sizes(), *format, operand);
  if (!allocates_directly(operand)) return at::empty_like(operand);
  const c10::IntArrayRef sizes = operand.sizes(), strides = operand.strides();
  if (operand.is_non_overlapping_and_dense()) {
    return at::detail::empty_strided_cpu(sizes, strides, operand.scalar_type());
  }
  return at::detail::empty_strided_cpu(sizes, at::infer_dense_strides(sizes, strides),
                                       operand.scalar_type());
}

}  // namespace

at::Tensor empty_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                         const at::Tensor& like) {
  if (!allocates_directly(like)) return at::empty_strided_symint(sizes, strides, like.options());
  return at::detail::empty_strided_cpu(C10_AS_INTARRAYREF_SLOW(sizes),
                                       C10_AS_INTARRAYREF_SLOW(strides), like.scalar_type());
}

at::Tensor empty_output(const at::Tensor& input, const Geometry& geometry) {
  return empty_in_format(geometry.output_sizes, geometry.output_format, input);
}

Gradients empty_gradients(const at::Tensor& input, const at::Tensor& weight,
                          const Geometry& geometry, GradientMask mask) {
  Gradients result;
  if (mask[kInput]) result[kInput] = empty_gradient(input, geometry.gradient_format);
  if (mask[kWeight]) result[kWeight] = empty_gradient(weight, geometry.gradient_format);
  if (mask[kBias]) {
    result[kBias] = empty_in_format(geometry.output_sizes[1], at::MemoryFormat::Contiguous, input);
  }
  return result;
}

}  // namespace tileconv::aten
