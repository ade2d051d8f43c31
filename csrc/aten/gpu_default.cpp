#include "aten/gpu_default.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <random>

#include "aten/passes.h"

namespace tileconv::aten {
namespace {

// The complement of what torch's own rules give to cuDNN. In float16 those also weigh the sizes,
// and all that they might pick is counted. Replace this with what benchmarks/gpu.py measures.
std::string_view reason_to_prefer_cudnn(const Layer& layer) {
  constexpr Index kFewestHalfChannels = 32;
  const Problem& problem = layer.problem;
  if (problem.groups == 1) return "dense layers on a GPU go to cuDNN";
  if (problem.in_channels != 1) return "grouped layers on a GPU go to cuDNN";
  if (layer.transposed) return "transposed layers on a GPU go to cuDNN";
  if (layer.channels_last && problem.dtype != DType::float64) {
    return "depthwise layers in channels_last go to cuDNN";
  }
  const bool dilated = std::ranges::max(problem.extents(&Axis::dilation)) > 1;
  if (problem.dtype == DType::float16 && problem.rank < 3 && !dilated &&
      problem.groups >= kFewestHalfChannels) {
    return "depthwise layers in float16 go to cuDNN";
  }
  return {};
}

// -1, 0 and 1, from a generator of its own, since torch's belongs to the user.
at::Tensor small_integers(c10::IntArrayRef sizes, std::minstd_rand& random) {
  at::Tensor tensor = at::detail::empty_cpu(sizes, at::kDouble);
  std::generate_n(tensor.mutable_data_ptr<double>(), tensor.numel(),
                  [&random] { return static_cast<double>(random() % 3) - 1; });
  return tensor;
}

// Sums of small integers are exact in any order, so all passes must give what the CPU's give.
bool is_exact(c10::Device device, at::ScalarType type) {
  struct Shape {
    Index height, width, kernel_height, kernel_width, stride;
  };
  constexpr Index kBatch = 2, kChannels = 5;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::minstd_rand random;
  const auto passes_exactly = [&](const Shape& shape) {
    const c10::SymInt stride(shape.stride), one(1);
    const Settings settings{stride, one, one, false, {}, kChannels, "direct"};
    const at::Tensor input = small_integers({kBatch, kChannels, shape.height, shape.width}, random);
    const at::Tensor weight =
        small_integers({kChannels, 1, shape.kernel_height, shape.kernel_width}, random);
    const at::Tensor bias = small_integers({kChannels}, random);
    const at::Tensor output = run_forward(input, weight, bias, settings);
    const at::Tensor upstream = small_integers(output.sizes(), random);
    const GradientMask all{true, true, true};
    const Gradients gradients = run_backward(upstream, input, weight, settings, all);

    const auto moved = [&](const at::Tensor& tensor) { return tensor.to(device, type); };
    const auto same = [&](const at::Tensor& theirs, const at::Tensor& exact) {
      return theirs.cpu().equal(exact.to(type));
    };
    return same(run_forward(moved(input), moved(weight), moved(bias), settings), output) &&
           std::ranges::equal(
               run_backward(moved(upstream), moved(input), moved(weight), settings, all), gradients,
               same);
  };
  constexpr Shape kShapes[] = {
      {19, 37, 3, 3, 1}, {21, 18, 5, 5, 2}, {9, 12, 7, 7, 1}, {1, 150, 1, 4, 1}};
  return std::ranges::all_of(kShapes, passes_exactly);
}

}  // namespace

std::string_view GpuDefault::hand_over_reason(const Layer& layer, c10::Device device,
                                              const CheckRunner& run_check) {
  constexpr const char* kFailed = "tileconv's kernels failed their check on this GPU";
  const std::string_view by_kind = reason_to_prefer_cudnn(layer);
  if (!by_kind.empty()) return by_kind;
  const std::scoped_lock lock(mutex_);
  Verdict& verdict = verdicts_[device.index()];
  if (verdict.failed) return kFailed;
  if (verdict.exact.contains(layer.problem.dtype)) return {};
  if (!run_check([&] { verdict.failed = !is_exact(device, layer.type); })) {
    return "tileconv can't check its kernels while a CUDA graph is captured";
  }
  if (verdict.failed) {
    TORCH_WARN(kFailed, ", ", device, ", in ", layer.type,
               ", so torch takes over. Please report what `python -m tileconv --check` prints");
    return kFailed;
  }
  verdict.exact.insert(layer.problem.dtype);
  return {};
}

}  // namespace tileconv::aten
