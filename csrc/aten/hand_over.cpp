#include "aten/hand_over.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <atomic>

namespace tileconv::aten {
namespace {

std::atomic<Index> hand_overs{0};

// torch pads both ends of an axis alike. The excess at one end is padded or cropped separately.
struct TorchSettings {
  explicit TorchSettings(const Geometry& geometry) : groups(geometry.groups.expect_int()) {
    for (int a = 0; a < geometry.rank; ++a) {
      const AxisSettings& axis = geometry.axes[a];
      const Index before = axis.pad_before.expect_int();
      const Index after = axis.pad_after.expect_int();
      stride.push_back(axis.stride.expect_int());
      padding.push_back(std::min(before, after));
      dilation.push_back(axis.dilation.expect_int());
      output_padding.push_back(axis.output_padding.expect_int());
      excess.insert(excess.begin(), {before - padding.back(), after - padding.back()});
      uneven |= before != after;
    }
  }

  at::Tensor padded(const at::Tensor& tensor) const {
    return uneven ? at::constant_pad_nd(tensor, excess) : tensor;
  }

  at::Tensor cropped(const at::Tensor& tensor) const {
    if (!uneven) return tensor;
    std::vector<Index> negated;
    for (const Index amount : excess) negated.push_back(-amount);
    return at::constant_pad_nd(tensor, negated);
  }

  c10::DimVector stride, padding, dilation, output_padding;
  Index groups;
  c10::DimVector excess;  // The last axis first, as constant_pad_nd takes it.
  bool uneven = false;
};

at::Tensor in_format(const at::Tensor& tensor, at::MemoryFormat format) {
  return tensor.layout() == at::kStrided ? tensor.contiguous(format) : tensor;
}

at::Tensor laid_out_like(const at::Tensor& gradient, const at::Tensor& operand) {
  const bool fits = operand.layout() != at::kStrided || gradient.strides() == operand.strides();
  return fits ? gradient : at::empty_like(operand).copy_(gradient);
}

}  // namespace

at::Tensor torch_forward(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const Geometry& geometry) {
  ++hand_overs;
  const TorchSettings even(geometry);
  const bool transposed = geometry.transposed;
  const at::Tensor output =
      at::convolution(transposed ? input : even.padded(input), weight, bias, even.stride,
                      even.padding, even.dilation, transposed, even.output_padding, even.groups);
  return in_format(transposed ? even.cropped(output) : output, geometry.output_format);
}

Gradients torch_backward(const at::Tensor& grad_output, const at::Tensor& input,
                         const at::Tensor& weight, const Geometry& geometry, GradientMask mask) {
  ++hand_overs;
  const TorchSettings even(geometry);
  const bool transposed = geometry.transposed;
  const Index out_channels = grad_output.size(1);
  const auto [by_input, by_weight, by_bias] = at::convolution_backward(
      transposed ? even.padded(grad_output) : grad_output, transposed ? input : even.padded(input),
      weight, c10::IntArrayRef(out_channels), even.stride, even.padding, even.dilation, transposed,
      even.output_padding, even.groups, mask);

  // Some of torch's backends return gradients that nobody asked for.
  Gradients grads;
  if (mask[kInput]) {
    grads[kInput] = laid_out_like(transposed ? by_input : even.cropped(by_input), input);
  }
  if (mask[kWeight]) grads[kWeight] = laid_out_like(by_weight, weight);
  if (mask[kBias]) grads[kBias] = by_bias;
  return grads;
}

Index count_hand_overs() { return hand_overs; }

}  // namespace tileconv::aten
