// The operator _activate.
#include <ATen/ExpandUtils.h>

#include "aten/fused/norm.h"
#include "aten/fused/tensors.h"
#include "cpu/norm/activate.h"

namespace tileconv::aten::fused {
namespace {

// torch saves the results of these, and the inputs of the others.
bool saves_result(Activation activation) {
  return activation.kind == ActivationKind::relu || activation.kind == ActivationKind::sigmoid;
}

bool saves_input(Activation activation) {
  return activation.kind != ActivationKind::none && !saves_result(activation);
}

bool varies_along(const at::Tensor& input, const at::Tensor& small, Index axis) {
  const Index own = small.defined() ? axis - input.dim() + small.dim() : -1;
  return own >= 0 && small.size(own) != 1;
}

// The one axis beside the samples' along which `small` varies: the second or the last. It is 0 if
// there is none, and absent if `small` broadcasts in another way or not at all.
std::optional<Index> channel_axis(const at::Tensor& input, const at::Tensor& small) {
  if (!small.defined()) return 0;
  if (input.dim() < 2 || !at::is_expandable_to(small.sizes(), input.sizes())) return {};
  Index found = 0;
  for (Index axis = 1; axis < input.dim(); ++axis) {
    if (!varies_along(input, small, axis)) continue;
    if (found != 0 || (axis != 1 && (axis != input.dim() - 1 || is_channels_last(input))))
      return {};
    found = axis;
  }
  return found;
}

class ActivateOperation final : public Operation {
 public:
  // A residual that broadcasts is a shift.
  enum Place : std::uint8_t { kX, kScale, kShift, kResidual, kOperandCount };

  // If the activation saves its input, x is the only operand.
  ActivateOperation(const TensorList& operands, Index axis, Activation activation)
      : activation_(activation), channels_last_(is_channels_last(operands[kX])) {
    const at::Tensor& x = operands[kX];
    for (const Place place : {kScale, kShift}) {
      const at::Tensor& small = operands[place];
      if (!small.defined()) continue;
      broadcasts_[place] = {
          {}, varies_along(x, small, 0), axis > 0 && varies_along(x, small, axis)};
      sizes_[place] = small.sizes();
      shape_.per_sample |= broadcasts_[place].per_sample;
    }
    shape_.dtype = dtype_of(x);
    shape_.batch = axis > 0 || shape_.per_sample ? x.size(0) : 1;
    shape_.channels = axis > 0 ? x.size(axis) : 1;
    shape_.positions = x.numel() / (shape_.batch * shape_.channels);
    shape_.channels_last = channels_last_ || axis > 1;
  }

  at::Tensor forward(const TensorList& operands, Wanted wanted, Saved& saved) override {
    const at::Tensor x = dense(operands[kX], channels_last_);
    const at::Tensor residual = dense(operands[kResidual], channels_last_);
    at::Tensor result = empty_like_result(x);
    kernels(operands).forward(x.const_data_ptr(), address_of(residual).data,
                              result.mutable_data_ptr());
    if (!saves_input(activation_) && !wanted[kScale]) saved.operands[kX].reset();
    if (!wanted[kX]) saved.operands[kScale].reset();
    for (const Place place : {kShift, kResidual}) saved.operands[place].reset();
    if (saves_result(activation_)) saved.result = result;
    return result;
  }

  TensorList backward(const at::Tensor& given_grad, const Saved& saved,
                      Wanted wanted) const override {
    // Gradients that equal the upstream one need no pass.
    const bool gates = activation_.kind != ActivationKind::none;
    Wanted written = wanted;
    written[kResidual] = wanted[kResidual] && gates;
    written[kX] =
        wanted[kX] && (saved.operands[kScale].defined() || (gates && !written[kResidual]));
    TensorList grads(kOperandCount);
    if (written.any()) {
      const at::Tensor grad = dense(given_grad, channels_last_);
      const at::Tensor x = dense(saved.operands[kX], channels_last_);
      const at::Tensor result = dense(saved.result, channels_last_);
      for (const Place place : {kX, kResidual}) {
        if (written[place]) grads[place] = empty_like_result(grad);
      }
      for (const Place place : {kScale, kShift}) {
        if (written[place]) grads[place] = empty_result(sizes_[place], grad.scalar_type());
      }
      kernels(saved.operands)
          .backward(address_of(x).data, address_of(result).data, grad.const_data_ptr(),
                    {address_of(grads[kX]).data, address_of(grads[kResidual]).data,
                     address_of(grads[kScale]), address_of(grads[kShift])});
    }
    if (!written[kResidual]) grads[kResidual] = given_grad;
    if (!written[kX]) grads[kX] = grads[kResidual];
    return grads;
  }

  at::Tensor replay(const Saved& saved) const override {
    const TensorList& operands = saved.operands;
    return replay_activate(operands[kX], operands[kScale],
                           operands[operands[kShift].defined() ? kShift : kResidual], activation_,
                           saved.result);
  }

 private:
  at::Tensor empty_like_result(const at::Tensor& x) const {
    return empty_result(x.sizes(), x.scalar_type(), channels_last_);
  }

  cpu::Activate kernels(const TensorList& operands) const {
    const at::Tensor scale = dense(operands[kScale]), shift = dense(operands[kShift]);
    auto broadcasts = broadcasts_;
    broadcasts[kScale].data = address_of(scale);
    broadcasts[kShift].data = address_of(shift);
    return {shape_, activation_, broadcasts[kScale], broadcasts[kShift], {thread_count()}};
  }

  const Activation activation_;
  const bool channels_last_;
  cpu::ChannelShape shape_;
  std::array<cpu::Broadcast, kShift + 1> broadcasts_;
  std::array<at::DimVector, kShift + 1> sizes_;
};

at::Tensor activate_operator(const at::Tensor& input, OptionalTensor scale, OptionalTensor residual,
                             std::string_view activation, double slope) {
  return activate(input, given(scale), given(residual), parse_activation(activation, slope));
}

}  // namespace

at::Tensor activate(const at::Tensor& input, const at::Tensor& scale, const at::Tensor& residual,
                    Activation activation) {
  const auto has_its_type = [&](const at::Tensor& other) {
    return !other.defined() || other.dtype() == input.dtype();
  };
  if (!has_kernels_for({input, scale, residual})) {
    const at::Tensor result = torch_activate(input, scale, residual, activation);
    return in_layout_of(input, result.is_same(input) ? input.clone() : result);
  }
  const auto is_larger = [&](const at::Tensor& other) {
    return other.defined() && other.numel() > input.numel() && has_its_type(other) &&
           at::is_expandable_to(input.sizes(), other.sizes());
  };
  if (is_larger(scale)) return activate(scale, input, residual, activation);
  if (is_larger(residual) && !scale.defined()) return activate(residual, {}, input, activation);
  const bool activates = activation.kind != ActivationKind::none;

  // torch multiplies or adds where an operand has another type, or broadcasts in a rare way. So it
  // does for a scale of the full size, where there is nothing to fuse and nothing to sum.
  const std::optional<Index> scale_axis = channel_axis(input, scale);
  if (!scale_axis || !has_its_type(scale) || (scale.defined() && scale.numel() == input.numel())) {
    const at::Tensor product = in_layout_of(input, input.mul(scale));
    return activates || residual.defined() ? activate(product, {}, residual, activation) : product;
  }
  const bool shifts = residual.defined() && residual.sizes() != input.sizes();
  const std::optional<Index> shift_axis = shifts ? channel_axis(input, residual) : 0;
  if (!shift_axis || !has_its_type(residual) ||
      (*scale_axis * *shift_axis != 0 && scale_axis != shift_axis)) {
    const at::Tensor product = scale.defined() ? activate(input, scale, {}, {}) : input;
    const at::Tensor sum = in_layout_of(input, product.add(residual));
    return activates ? activate(sum, {}, {}, activation) : sum;
  }
  // As in torch, the sum is saved and not its terms, which may be changed in place afterwards.
  if (saves_input(activation) && (scale.defined() || residual.defined())) {
    return activate(activate(input, scale, residual, {}), {}, {}, activation);
  }
  const TensorList operands{input, scale, shifts ? residual : at::Tensor(),
                            shifts ? at::Tensor() : residual};
  return run(c10::make_intrusive<ActivateOperation>(operands, std::max(*scale_axis, *shift_axis),
                                                    activation),
             operands);
}

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library,
         "_activate(Tensor input, Tensor? scale, Tensor? residual, str activation, float slope) "
         "-> Tensor",
         activate_operator);
}

}  // namespace tileconv::aten::fused
