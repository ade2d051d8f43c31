#include "aten/passes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/real.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "aten/complex.h"
#include "aten/hand_over.h"
#include "aten/results.h"
#include "cpu/convolution.h"

namespace tileconv::aten {
namespace {

std::atomic<Algorithm> auto_on_cpu = Algorithm::automatic;

// A complex type gives the type of its parts.
std::optional<DType> kernel_dtype(at::ScalarType type) {
  type = c10::toRealValueType(type);
  if (type == at::kFloat) return DType::float32;
  if (type == at::kDouble) return DType::float64;
  if (type == at::kBFloat16) return DType::bfloat16;
  if (type == at::kHalf) return DType::float16;
  return std::nullopt;
}

// The Problem of a call, but for its strides.
Problem describe(DType dtype, const at::Tensor& input, const at::Tensor& weight,
                 const Geometry& geometry) {
  const Index groups = geometry.groups.expect_int();
  Problem problem{.dtype = dtype,
                  .rank = geometry.rank,
                  .batch = input.size(0),
                  .groups = groups,
                  .in_channels = weight.size(1),
                  .out_channels = weight.size(0) / groups};
  for (int a = 0; a < geometry.rank; ++a) {
    const AxisSettings& given = geometry.axes[a];
    Axis& axis = problem.axes[kAxes - geometry.rank + a];
    axis.input = input.size(2 + a);
    axis.output = geometry.output_sizes[2 + a].expect_int();
    if (geometry.transposed) std::swap(axis.input, axis.output);
    axis.kernel = weight.size(2 + a);
    axis.pad = given.pad_before.expect_int();
    // A step that is never taken may be as large as int64 allows, and its products would overflow.
    const Index padded = axis.input + axis.pad + given.pad_after.expect_int();
    axis.stride = std::min(given.stride.expect_int(), padded);
    axis.dilation = axis.kernel > 1 ? given.dilation.expect_int() : 1;
  }
  return problem;
}

Extents spatial_strides(const at::Tensor& tensor) {
  Extents strides{};
  const c10::IntArrayRef given = tensor.strides().slice(2);
  std::copy_backward(given.begin(), given.end(), strides.end());
  return strides;
}

ActivationStrides activation_strides(const at::Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(1), spatial_strides(tensor)};
}

// The three tensors of one pass, in the roles that they have in a Problem.
struct Roles {
  Roles(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output,
        bool transposed)
      : x(transposed ? output : input), w(weight), y(transposed ? input : output) {}

  Problem laid_out(Problem problem) const {
    problem.x = activation_strides(x);
    problem.y = activation_strides(y);
    const Index group = problem.groups > 1 ? problem.out_channels * w.stride(0) : 0;
    problem.w = {group, w.stride(0), w.stride(1), spatial_strides(w)};
    return problem;
  }

  const at::Tensor &x, &w, &y;
};

// A transposed convolution has x and y exchanged, and with them the passes that write those.
Pass kernel_pass(Pass pass, bool transposed) {
  if (!transposed || pass == Pass::weight_gradient) return pass;
  return pass == Pass::forward ? Pass::input_gradient : Pass::forward;
}

const at::Tensor& with_storage_checked(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided, "a tensor of size ", tensor.sizes(),
              " must be strided like the input, but has layout ", tensor.layout());
  check_storage(tensor);
  return tensor;
}

const void* values(const at::Tensor& tensor) {
  return tensor.defined() ? with_storage_checked(tensor).const_data_ptr() : nullptr;
}

// Chooses who runs one call, and runs its passes if that is us.
class Runner {
 public:
  Runner(const at::Tensor& input, const at::Tensor& weight, const Geometry& geometry,
         const Overrides& overrides)
      : transposed_(geometry.transposed), call_{input.device(), geometry.algorithm, overrides} {
    if (input.is_cpu()) call_.algorithm = on_cpu(call_.algorithm);
    const std::optional<DType> dtype = kernel_dtype(input.scalar_type());
    if (backend_ == nullptr) {
      hand_over_reason_ = c10::str("tileconv has no kernel for device ", input.device());
      if (input.is_cuda()) {
        TORCH_WARN_ONCE("tileconv was built without CUDA, so torch takes over");
      }
    } else if (!dtype) {
      hand_over_reason_ = c10::str("tileconv has no kernel for dtype ", input.scalar_type());
    } else if (input.layout() != at::kStrided || weight.layout() != at::kStrided) {
      hand_over_reason_ = "tileconv has kernels for the strided layout only";
    } else {
      problem_ = describe(*dtype, input, weight, geometry);
      if (call_.algorithm == Algorithm::automatic) {
        const Layer layer{problem_, input.scalar_type(), transposed_,
                          geometry.output_format != at::MemoryFormat::Contiguous};
        hand_over_reason_ = backend_->hand_over_reason(layer, input.device());
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(!hands_over() || call_.algorithm == Algorithm::automatic,
                                hand_over_reason_,
                                ", and only algorithm='auto' hands over to torch");
  }

  bool hands_over() const { return !hand_over_reason_.empty(); }
  const std::string& hand_over_reason() const { return hand_over_reason_; }

  Plan plan(Pass pass, const at::Tensor& input, const at::Tensor& weight,
            const at::Tensor& output) const {
    const Roles roles(input, weight, output, transposed_);
    return backend_->plan(roles.laid_out(problem_), kernel_pass(pass, transposed_), call_);
  }

  // Writes the tensor that `pass` is named after. `bias` is read, or written with the weight.
  void run(Pass pass, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output,
           const at::Tensor& bias) const try {
    const Roles roles(input, weight, output, transposed_);
    const auto& [x, w, y] = roles;
    const Problem problem = roles.laid_out(problem_);
    pass = kernel_pass(pass, transposed_);
    Operands operands;
    if (pass == Pass::forward) {
      operands = {{.x = values(x), .w = values(w), .bias = values(bias)}, {.y = result(y)}};
    } else if (pass == Pass::input_gradient) {
      operands = {{.w = values(w), .y = values(y), .bias = values(bias)}, {.x = result(x)}};
    } else {
      operands = {{.x = values(x), .y = values(y)}, {.w = result(w), .bias = result(bias)}};
    }
    backend_->run(problem, pass, operands, call_);
  } catch (const std::bad_alloc&) {
    report_no_scratch(input, weight);
  }

  // Not for a transposed convolution.
  void run_all_gradients(const at::Tensor& grad_output, const at::Tensor& input,
                         const at::Tensor& weight, const Geometry& geometry,
                         const Gradients& grads) const try {
    backend_->run(
        problem_of(input, weight, grad_output, geometry, grads), Pass::both_gradients,
        {{.x = values(input), .w = values(weight), .y = values(grad_output)},
         {.x = result(grads[kInput]), .w = result(grads[kWeight]), .bias = result(grads[kBias])}},
        call_);
  } catch (const std::bad_alloc&) {
    report_no_scratch(input, weight);
  }

  void sum_channels(const at::Tensor& grad_output, const at::Tensor& sums) const {
    Problem problem = problem_;
    if (transposed_) {
      std::swap(problem.in_channels, problem.out_channels);
      for (Axis& axis : problem.axes) std::swap(axis.input, axis.output);
    }
    problem.y = activation_strides(grad_output);
    backend_->run(problem, Pass::bias_gradient,
                  {{.y = values(grad_output)}, {.bias = result(sums)}}, call_);
  }

 private:
  void* result(const at::Tensor& tensor) const {
    if (!tensor.defined()) return nullptr;
    backend_->prepare_result(tensor.mutable_data_ptr(), tensor.nbytes());
    return tensor.mutable_data_ptr();
  }

  bool transposed_;
  Call call_;
  const Backend* backend_ = backend_for(call_.device.type());
  Problem problem_;
  std::string hand_over_reason_;
};

}  // namespace

at::Tensor run_forward(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       const Settings& settings, const Overrides& overrides) {
  const Geometry geometry = check_arguments(input, weight, bias, settings);
  const c10::DeviceGuard guard(input.device());
  if (input.is_complex()) {
    return complex_forward(input, weight, bias, settings, geometry, overrides);
  }
  return run_real_forward(input, weight, bias, geometry, overrides);
}

at::Tensor run_real_forward(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const Geometry& geometry,
                            const Overrides& overrides) {
  const Runner runner(input, weight, geometry, overrides);
  if (runner.hands_over()) return torch_forward(input, weight, bias, geometry);

  at::Tensor output = empty_output(input, geometry);
  runner.run(Pass::forward, input, weight, output,
             bias.defined() ? with_storage_checked(bias).contiguous() : bias);
  return output;
}

Gradients run_backward(const at::Tensor& grad_output, const at::Tensor& input,
                       const at::Tensor& weight, const Settings& settings, GradientMask mask,
                       const Overrides& overrides) {
  const Geometry geometry = check_backward_arguments(grad_output, input, weight, settings);
  const c10::DeviceGuard guard(input.device());
  if (input.is_complex()) {
    return complex_backward(grad_output, input, weight, settings, geometry, mask, overrides);
  }
  return run_real_backward(grad_output, input, weight, geometry, mask, overrides);
}

Gradients run_real_backward(const at::Tensor& grad_output, const at::Tensor& input,
                            const at::Tensor& weight, const Geometry& geometry, GradientMask mask,
                            const Overrides& overrides) {
  const Runner runner(input, weight, geometry, overrides);
  if (runner.hands_over()) return torch_backward(grad_output, input, weight, geometry, mask);

  Gradients grads = empty_gradients(input, weight, geometry, mask);
  if (mask[kInput] && mask[kWeight] && !geometry.transposed) {
    runner.run_all_gradients(grad_output, input, weight, geometry, grads);
    return grads;
  }
  // The weight gradient sums y on the way, but a transposed convolution's y is its input.
  const bool bias_with_weight = mask[kWeight] && !geometry.transposed;
  if (mask[kWeight]) {
    runner.run(Pass::weight_gradient, input, grads[kWeight], grad_output,
               bias_with_weight ? grads[kBias] : at::Tensor());
  }
  if (mask[kBias] && !bias_with_weight) runner.sum_channels(grad_output, grads[kBias]);
  if (mask[kInput]) runner.run(Pass::input_gradient, grads[kInput], weight, grad_output, {});
  return grads;
}

std::variant<Plan, std::string> plan_pass(Pass pass, const at::Tensor& input,
                                          const at::Tensor& weight, const Settings& settings,
                                          const Overrides& overrides) {
  const Geometry geometry = check_arguments(input, weight, {}, settings);
  if (input.is_complex()) {
    return plan_pass(pass, at::real(input), at::real(weight), settings, overrides);
  }
  const c10::DeviceGuard guard(input.device());
  const Runner runner(input, weight, geometry, overrides);
  if (runner.hands_over()) return runner.hand_over_reason();

  // Meta tensors have the results' strides, and take no memory.
  const auto on_meta = [](const at::Tensor& tensor) -> at::Tensor {
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  };
  const at::Tensor meta_input = on_meta(input);
  const Gradients grads = empty_gradients(meta_input, on_meta(weight), geometry, {true, true});
  return runner.plan(pass, pass == Pass::input_gradient ? grads[kInput] : input,
                     pass == Pass::weight_gradient ? grads[kWeight] : weight,
                     empty_output(meta_input, geometry));
}

Problem problem_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output,
                   const Geometry& geometry, const Gradients& grads) {
  const Problem sizes = describe(*kernel_dtype(input.scalar_type()), input, weight, geometry);
  Problem problem = Roles(input, weight, output, geometry.transposed).laid_out(sizes);
  if (!grads[kInput].defined()) return problem;
  const Problem results = Roles(grads[kInput], grads[kWeight], output, false).laid_out(sizes);
  problem.x_gradient = results.x;
  problem.w_gradient = results.w;
  return problem;
}

bool has_kernels(at::ScalarType type) { return kernel_dtype(type).has_value(); }

void report_no_scratch(const at::Tensor& input, const at::Tensor& weight) {
  C10_THROW_ERROR(OutOfMemoryError,
                  c10::str("not enough memory for the scratch of input of size ", input.sizes(),
                           " and weight of size ", weight.sizes()));
}

void check_storage(const at::Tensor& tensor) {
  const std::size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "a tensor of size ", tensor.sizes(), " needs ",
              needed, " bytes, but its storage holds ", tensor.storage().nbytes());
}

Algorithm on_cpu(Algorithm algorithm) {
  return algorithm == Algorithm::automatic ? auto_on_cpu.load() : algorithm;
}
void set_cpu_algorithm(Algorithm algorithm) { auto_on_cpu = algorithm; }

std::vector<std::string> available_isas() { return cpu::available_isas(); }
std::string default_isa() { return cpu::default_isa(); }

double measure_fma_limit(int threads) {
  TORCH_CHECK_VALUE(threads > 0, "threads must be positive, but got ", threads);
  return cpu::measure_fma_limit(threads);
}

bool has_cuda_kernels() { return backend_for(c10::DeviceType::CUDA) != nullptr; }

}  // namespace tileconv::aten
