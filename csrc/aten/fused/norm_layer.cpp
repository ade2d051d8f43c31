// The operator _layer_norm.
#include <ATen/ops/layer_norm.h>
#include <c10/util/accumulate.h>

#include "aten/fused/norm.h"
#include "aten/fused/tensors.h"
#include "cpu/norm/layer_norm.h"

namespace tileconv::aten::fused {
namespace {

class LayerNormOperation final : public Operation {
 public:
  LayerNormOperation(c10::IntArrayRef shape, double eps) : shape_(shape), eps_(eps) {}

  at::Tensor forward(const TensorList& operands, Wanted /*wanted*/, Saved& saved) override {
    const at::Tensor x = dense(operands[kNormInput]);
    const at::Tensor weight = dense(operands[kNormWeight]), bias = dense(operands[kNormBias]);
    at::Tensor result = empty_result(x.sizes(), x.scalar_type());
    saved.extra = empty_result({x.numel() / length_, cpu::kLayerStatistics}, compute_type(x));
    kernels(x, weight, bias, saved.extra)
        .forward(x.const_data_ptr(), result.mutable_data_ptr(), {thread_count()});
    return result;
  }

  TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted wanted) const override {
    const at::Tensor x = dense(saved.operands[kNormInput]),
                     weight = dense(saved.operands[kNormWeight]);
    const at::Tensor statistics = dense(saved.extra);
    TensorList grads(kNormOperands);
    const at::Tensor x_grad =
        wanted[kNormInput] ? empty_result(x.sizes(), x.scalar_type()) : at::Tensor();
    const cpu::NormGradients places = NormCall::gradients(x_grad, saved, wanted, grads);
    kernels(x, weight, {}, statistics)
        .backward(x.const_data_ptr(), dense(grad).const_data_ptr(), places.x, places.weight,
                  places.bias, {thread_count()});
    return grads;
  }

  at::Tensor replay(const Saved& saved) const override {
    const at::Tensor& input = saved.operands[kNormInput];
    const auto widened = [&](NormOperand place) {
      const at::Tensor& operand = saved.operands[place];
      return operand.defined() ? operand.to(compute_type(input)) : operand;
    };
    return at::layer_norm(widened(kNormInput), shape_, widened(kNormWeight), widened(kNormBias),
                          eps_)
        .to(input.scalar_type());
  }

 private:
  static at::ScalarType compute_type(const at::Tensor& x) {
    return at::promoteTypes(x.scalar_type(), at::kFloat);
  }

  cpu::LayerNorm kernels(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                         const at::Tensor& statistics) const {
    return {dtype_of(x), x.numel() / length_,        length_, address_of(weight), address_of(bias),
            eps_,        address_of(statistics).data};
  }

  const at::DimVector shape_;
  const Index length_ = c10::multiply_integers(shape_);
  const double eps_;
};

at::Tensor layer_norm_operator(const at::Tensor& input, c10::IntArrayRef shape,
                               OptionalTensor weight, OptionalTensor bias, double eps) {
  const TensorList operands{input, given(weight), given(bias)};
  const auto fits = [shape](const at::Tensor& parameter) {
    return !parameter.defined() || parameter.sizes() == shape;
  };
  if (!has_kernels_for(operands) || shape.empty() || std::ssize(shape) > input.dim() ||
      input.sizes().slice(input.dim() - shape.size()) != shape || !fits(operands[kNormWeight]) ||
      !fits(operands[kNormBias]) ||
      !have_suitable_types(input, at::TensorList(operands).slice(kNormWeight))) {
    return at::layer_norm(input, shape, weight, bias, eps);
  }
  return run(c10::make_intrusive<LayerNormOperation>(shape, eps), operands);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library,
         "_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, "
         "float eps) -> Tensor",
         layer_norm_operator);
}

}  // namespace tileconv::aten::fused
