// The operator _linear: a pointwise convolution, whose positions are the input's leading axes.
#include <ATen/ops/linear.h>

#include <algorithm>

#include "aten/fused/operation.h"
#include "aten/fused/tensors.h"
#include "aten/settings.h"
#include "cpu/convolution.h"

namespace tileconv::aten::fused {
namespace {

// The leading axes of some tensors as those of a Problem. Neighbours merge where all strides allow.
class Positions {
 public:
  Positions(std::initializer_list<at::Tensor> tensors) {
    const c10::IntArrayRef sizes = tensors.begin()->sizes();
    for (auto axis = std::ssize(sizes) - 2; axis >= 0; --axis) {
      if (sizes[axis] == 1) continue;
      const auto continues = [&](const at::Tensor& tensor) {
        return tensor.stride(axis) == tensor.stride(innermost_.back()) * sizes_.back();
      };
      if (!sizes_.empty() && std::ranges::all_of(tensors, continues)) {
        sizes_.back() *= sizes[axis];
      } else {
        innermost_.push_back(axis);
        sizes_.push_back(sizes[axis]);
      }
    }
  }

  bool fit() const { return sizes_.size() <= kAxes; }

  Problem problem(DType dtype, c10::IntArrayRef weight_sizes) const {
    Problem problem{
        .dtype = dtype, .in_channels = weight_sizes[1], .out_channels = weight_sizes[0]};
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      problem.axes[kAxes - 1 - i] = {.input = sizes_[i], .output = sizes_[i]};
    }
    return problem;
  }

  ActivationStrides strides(const at::Tensor& tensor) const {
    ActivationStrides strides{.channel = tensor.stride(-1)};
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      strides.space[kAxes - 1 - i] = tensor.stride(innermost_[i]);
    }
    return strides;
  }

 private:
  at::DimVector innermost_, sizes_;  // Of each merged axis, the last first.
};

WeightStrides matrix_strides(const at::Tensor& weight) {
  return {.out = weight.stride(0), .in = weight.stride(1)};
}

void run_pointwise(const Problem& problem, Pass pass, const Operands& operands) {
  cpu::run(problem, pass, operands, {.algorithm = Algorithm::direct}, thread_count());
}

class Linear final : public Operation {
 public:
  at::Tensor forward(const TensorList& operands, Wanted wanted, Saved& saved) override {
    const at::Tensor &weight = operands[kWeight], bias = dense(operands[kBias]);
    const at::Tensor input =
        Positions{operands[kInput]}.fit() ? operands[kInput] : dense(operands[kInput]);
    input_sizes_ = input.sizes();
    weight_sizes_ = weight.sizes();
    at::DimVector sizes = input_sizes_;
    sizes.back() = weight.size(0);
    at::Tensor output = empty_result(sizes, input.scalar_type());

    const Positions positions{input};
    Problem problem = positions.problem(dtype_of(input), weight_sizes_);
    problem.x = positions.strides(input);
    problem.w = matrix_strides(weight);
    problem.y = positions.strides(output);
    run_pointwise(
        problem, Pass::forward,
        {{.x = data_or_null(input), .w = data_or_null(weight), .bias = data_or_null(bias)},
         {.y = result_or_null(output)}});
    if (!wanted[kWeight]) saved.operands[kInput].reset();
    if (!wanted[kInput]) saved.operands[kWeight].reset();
    saved.operands[kBias].reset();
    return output;
  }

  TensorList backward(const at::Tensor& upstream, const Saved& saved,
                      Wanted wanted) const override {
    const at::ScalarType type = upstream.scalar_type();
    TensorList grads(kOperands);
    if (wanted[kInput]) grads[kInput] = empty_result(input_sizes_, type);
    if (wanted[kWeight]) grads[kWeight] = empty_result(weight_sizes_, type);
    if (wanted[kBias]) grads[kBias] = empty_result(weight_sizes_[0], type);

    at::Tensor grad = upstream, input = wanted[kWeight] ? saved.operands[kInput] : upstream;
    if (!Positions{grad, input}.fit()) {
      grad = dense(grad);
      input = wanted[kWeight] ? dense(input) : grad;
    }
    const Positions positions{grad, input};
    Problem both = positions.problem(dtype_of(grad), weight_sizes_);
    both.y = positions.strides(grad);
    Operands data{
        {.y = data_or_null(grad)},
        {.x = result_or_null(grads[kInput]), .w = result_or_null(grads[kWeight])},
    };
    if (wanted[kInput]) {
      both.w = matrix_strides(saved.operands[kWeight]);
      both.x_gradient = positions.strides(grads[kInput]);
      data.read.w = data_or_null(saved.operands[kWeight]);
    }
    void* const bias = result_or_null(grads[kBias]);
    if (wanted[kWeight]) {
      both.x = positions.strides(input);
      both.w_gradient = matrix_strides(grads[kWeight]);
      data.read.x = data_or_null(input);
      data.written.bias = bias;
    } else if (wanted[kBias]) {
      run_pointwise(both, Pass::bias_gradient, {{.y = data.read.y}, {.bias = bias}});
    }
    if (wanted[kInput] && wanted[kWeight]) {
      run_pointwise(both, Pass::both_gradients, data);
    } else if (wanted[kInput] || wanted[kWeight]) {
      const Pass pass = wanted[kInput] ? Pass::input_gradient : Pass::weight_gradient;
      run_pointwise(one_gradient_of(both, pass), pass, data);
    }
    return grads;
  }

  at::Tensor replay(const Saved& saved) const override {
    return at::linear(saved.operands[kInput], saved.operands[kWeight], saved.operands[kBias]);
  }

 private:
  at::DimVector input_sizes_, weight_sizes_;
};

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  TensorList operands = {input, weight, bias.value_or(at::Tensor())};
  if (!has_kernels_for(operands)) return at::linear(input, weight, bias);
  for (at::Tensor& operand : operands) operand = autocast_to_lower_precision(operand);
  if (!is_plain_linear(operands[kInput], operands[kWeight], operands[kBias])) {
    return at::linear(input, weight, bias);
  }
  return run(c10::make_intrusive<Linear>(), operands);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tileconv, library) {
  define(library, "_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", linear);
}

}  // namespace tileconv::aten::fused
