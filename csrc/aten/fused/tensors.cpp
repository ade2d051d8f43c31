#include "aten/fused/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <utility>

#include "cpu/frozen/memory.h"
#include "cpu/runtime/pages.h"

namespace tileconv::aten::fused {
namespace {

at::DimVector dense_strides(c10::IntArrayRef sizes, bool channels_last) {
  at::DimVector strides(sizes.size(), 1);
  Index stride = channels_last ? sizes[1] : 1;
  for (auto axis = std::ssize(sizes) - 1; axis >= 0; --axis) {
    if (channels_last && axis == 1) continue;
    strides[axis] = stride;
    stride *= sizes[axis];
  }
  return strides;
}

bool has_layouts(const at::Tensor& tensor) {
  return tensor.dim() >= 3 && tensor.dim() <= 5 && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

thread_local bool keeps_results = false;

class KeptAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override try {
    void* const data = cpu::take_kept_memory(bytes);
    return {data, data, cpu::give_back_kept_memory, at::kCPU};
  } catch (const std::bad_alloc&) {
    C10_THROW_ERROR(OutOfMemoryError, c10::str("not enough memory for ", bytes, " bytes"));
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

c10::Allocator* kept_allocator() {
  static auto* const allocator = new KeptAllocator;  // Tensors may outlive every static object.
  return allocator;
}

}  // namespace

KeptResults::KeptResults(bool kept) : before_(std::exchange(keeps_results, kept)) {}
KeptResults::~KeptResults() { keeps_results = before_; }

bool wants_kept_results(const at::Tensor& operand) {
  return keeps_results || operand.storage().allocator() == kept_allocator();
}

bool is_last_use_of_kept(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && !at::isTensorSubclassLike(tensor) && tensor.has_storage() &&
         tensor.storage().use_count() == 1 && tensor.storage().allocator() == kept_allocator();
}

DType dtype_of(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kFloat) return DType::float32;
  if (type == at::kDouble) return DType::float64;
  return type == at::kBFloat16 ? DType::bfloat16 : DType::float16;
}

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

bool is_channels_last(const at::Tensor& tensor) {
  if (!has_layouts(tensor)) return false;
  if (tensor.dim() > 3) return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
  return tensor.sym_size(1) > 1 && tensor.sym_stride(1) == 1 &&
         tensor.sym_stride(2) >= tensor.sym_size(1);
}

at::Tensor empty_result(c10::IntArrayRef sizes, at::ScalarType type, bool channels_last) {
  const at::DimVector strides = dense_strides(sizes, channels_last);
  if (keeps_results) {
    return at::detail::empty_strided_generic(sizes, strides, kept_allocator(),
                                             c10::DispatchKeySet(c10::DispatchKey::CPU), type);
  }
  at::Tensor result = at::detail::empty_strided_cpu(sizes, strides, type);
  cpu::advise_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result;
}

at::Tensor dense(const at::Tensor& tensor, bool channels_last) {
  if (!tensor.defined()) return tensor;
  const at::DimVector strides = dense_strides(tensor.sizes(), channels_last);
  for (Index axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) != 1 && tensor.stride(axis) != strides[axis]) {
      return empty_result(tensor.sizes(), tensor.scalar_type(), channels_last).copy_(tensor);
    }
  }
  return tensor;
}

bool is_plain_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  return input.dim() >= 1 && weight.dim() == 2 && input.size(-1) == weight.size(1) &&
         weight.dtype() == input.dtype() &&
         (!bias.defined() ||
          (bias.dim() == 1 && bias.size(0) == weight.size(0) && bias.dtype() == input.dtype()));
}

at::Tensor in_layout_of(const at::Tensor& input, const at::Tensor& result) {
  if (!has_layouts(result) || result.dim() != input.dim()) return result;
  if (!is_channels_last(input)) return result.contiguous();
  // Memory formats would serve neither three axes nor vmap.
  const at::Tensor moved = result.movedim(1, -1);
  return moved.is_contiguous() ? result : moved.contiguous().movedim(-1, 1);
}

}  // namespace tileconv::aten::fused
