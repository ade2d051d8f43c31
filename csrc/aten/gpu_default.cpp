#include "aten/gpu_default.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <random>

#include "aten/passes.h"
#include "cuda/check_layers.h"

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
  using cuda::CheckLayer;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::minstd_rand random;
  const auto passes_exactly = [&](const CheckLayer& layer) {
    const c10::SymInt stride(layer.stride), dilation(layer.dilation);
    const std::array<c10::SymInt, 2> padding{layer.kernel_height > 1 ? layer.pad : 0, layer.pad};
    const Settings settings{stride, padding, dilation, false, {}, CheckLayer::kGroups, "direct"};
    const Index outputs = CheckLayer::kGroups * layer.out_channels;
    const auto format =
        layer.channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
    const at::Tensor input =
        small_integers({CheckLayer::kBatch, CheckLayer::kGroups, layer.height, layer.width}, random)
            .contiguous(format);
    const at::Tensor weight =
        small_integers({outputs, 1, layer.kernel_height, layer.kernel_width}, random);
    const at::Tensor bias = small_integers({outputs}, random);
    const at::Tensor output = run_forward(input, weight, bias, settings);
    const at::Tensor upstream = small_integers(output.sizes(), random).contiguous(format);
    const GradientMask all{true, true, true};
    const Gradients gradients = run_backward(upstream, input, weight, settings, all);

    const auto moved = [&](const at::Tensor& tensor) { return tensor.to(device, type); };
    const auto same = [&](const at::Tensor& theirs, const at::Tensor& exact) {
      return theirs.cpu().equal(exact.to(type));
    };
    const at::Tensor x = moved(input), w = moved(weight);
    return same(run_forward(x, w, moved(bias), settings), output) &&
           std::ranges::equal(run_backward(moved(upstream), x, w, settings, all), gradients, same);
  };
  return std::ranges::all_of(cuda::check_layers(), passes_exactly);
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
