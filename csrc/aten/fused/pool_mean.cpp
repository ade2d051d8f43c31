#include "aten/fused/pool_mean.h"

#include <ATen/WrapDimUtilsMulti.h>

#include <algorithm>
#include <functional>

#include "aten/fused/operation.h"
#include "aten/fused/tensors.h"
#include "cpu/kernels/isa.h"
#include "cpu/pool/mean.h"

namespace tileconv::aten::fused {
namespace {

using AxisSet = std::bitset<at::dim_bitset_size>;

// The axes that are longer than one, the outermost in memory first, with the reduced ones side by
// side. Where they don't lie so, they move to the end, and the input is copied.
at::DimVector order_of_axes(const at::Tensor& input, AxisSet reduced) {
  at::DimVector order;
  for (Index axis = 0; axis < input.dim(); ++axis) {
    if (input.size(axis) > 1) order.push_back(axis);
  }
  std::ranges::stable_sort(order, std::greater(), [&](Index axis) { return input.stride(axis); });
  const auto is_reduced = [&](Index axis) { return reduced[axis]; };
  const auto run = std::ranges::find_if(order, is_reduced);
  if (!std::is_partitioned(run, order.end(), is_reduced)) {
    std::ranges::stable_partition(order, std::not_fn(is_reduced));
  }
  return order;
}

at::DimVector strides_in_order(c10::IntArrayRef sizes, c10::IntArrayRef order) {
  at::DimVector strides(sizes.size(), 1);
  Index stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= sizes[*axis];
  }
  return strides;
}

// The tensor itself if it is dense in that order, and else an uninitialised one that is.
at::Tensor in_order(const at::Tensor& tensor, c10::IntArrayRef order) {
  const at::DimVector strides = strides_in_order(tensor.sizes(), order);
  const bool fits = std::ranges::all_of(order, [&](Index axis) {
    return tensor.size(axis) == 1 || tensor.stride(axis) == strides[axis];
  });
  if (fits) return tensor;
  return empty_result(tensor.numel(), tensor.scalar_type()).as_strided(tensor.sizes(), strides);
}

class Averaging final : public Operation {
 public:
  Averaging(const at::Tensor& input, c10::IntArrayRef dims, bool keepdim)
      : sizes_(input.sizes()), dims_(dims), keepdim_(keepdim) {
    for (Index axis = 0; axis < input.dim(); ++axis) {
      if (reduced_[axis]) length_ *= std::exchange(kept_sizes_[axis], 1);
    }
  }

  at::Tensor forward(const TensorList& operands, Wanted /*wanted*/, Saved& saved) override {
    const at::Tensor& input = operands[0];
    at::DimVector sizes;
    for (Index axis = 0; axis < input.dim(); ++axis) {
      if (keepdim_ || !reduced_[axis]) sizes.push_back(kept_sizes_[axis]);
    }
    at::Tensor result =
        empty_result(sizes, input.scalar_type(), keepdim_ && is_channels_last(input));
    const at::Tensor kept = keepdim_ ? result : result.view(kept_sizes_);

    const at::DimVector order = order_of_axes(input, reduced_);
    cpu::Mean mean{.dtype = dtype_of(input), .length = length_};
    for (auto axis = order.rbegin(); axis != order.rend() && !reduced_[*axis]; ++axis) {
      mean.inner *= sizes_[*axis];
    }
    mean.outer = result.numel() / mean.inner;
    const at::Tensor from = in_order(input, order), to = in_order(kept, order);
    if (!from.is_same(input)) from.copy_(input);
    cpu::take_mean(cpu::kernels_for("", mean.dtype), mean, from.const_data_ptr(),
                   to.mutable_data_ptr(), thread_count());
    if (!to.is_same(kept)) kept.copy_(to);
    saved.operands[0].reset();
    return result;
  }

  // A view, as the gradient of a sum is. Whoever reads it is spared a trip to memory.
  TensorList backward(const at::Tensor& grad, const Saved& /*nothing*/,
                      Wanted /*all*/) const override {
    return {grad.div(length_).reshape(kept_sizes_).expand(sizes_)};
  }

  at::Tensor replay(const Saved& saved) const override {
    return saved.operands[0].mean(dims_, keepdim_);
  }

 private:
  at::DimVector sizes_, dims_;
  bool keepdim_;
  // No dims stand for all.
  AxisSet reduced_ = dims_.empty() ? ~AxisSet() : at::dim_list_to_bitset(dims_, sizes_.size());
  at::DimVector kept_sizes_ = sizes_;
  Index length_ = 1;
};

}  // namespace

at::Tensor mean(const at::Tensor& input, c10::IntArrayRef dims, bool keepdim) {
  if (!has_kernels_for(input) || input.dim() > Index{at::dim_bitset_size}) {
    return in_layout_of(input, input.mean(dims, keepdim));
  }
  return run(c10::make_intrusive<Averaging>(input, dims, keepdim), {input});
}

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library, "_mean(Tensor input, int[] dims, bool keepdim) -> Tensor", mean);
}

}  // namespace tileconv::aten::fused
