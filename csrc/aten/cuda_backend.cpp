// Gives the CUDA passes torch's stream, allocator and TF32 setting.
//
// It reaches them through interfaces that every torch has, so it builds beside a CPU-only one too.
#include "aten/cuda_backend.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>

#include "aten/gpu_default.h"
#include "cuda/convolution.h"

namespace tileconv::aten {
namespace {

class CudaBackend final : public Backend {
 public:
  std::string_view hand_over_reason(const Layer& layer, c10::Device device) const override {
    if (architecture(device) != 0) {
      return rules_.hand_over_reason(layer, device, [device](const auto& check) {
        return cuda::run_outside_capture(stream_of(device), check);
      });
    }
    TORCH_WARN_ONCE(kNoCode, ", so torch takes over. ", kRemedy);
    return kNoCode;
  }

  Plan plan(const Problem& problem, Pass pass, const Call& call) const override {
    return cuda::plan(problem, pass, options(call));
  }
  void run(const Problem& problem, Pass pass, const Operands& operands,
           const Call& call) const override {
    const auto& [read, written] = operands;
    switch (pass) {
      case Pass::forward:
        return cuda::forward(problem, read.x, read.w, read.bias, written.y, options(call));
      case Pass::input_gradient:
        return cuda::input_gradient(problem, read.y, read.w, read.bias, written.x, options(call));
      case Pass::weight_gradient:
        return cuda::weight_gradient(problem, read.x, read.y, written.w, written.bias,
                                     options(call));
      case Pass::both_gradients:
        for (const Pass one : {Pass::weight_gradient, Pass::input_gradient}) {
          run(one_gradient_of(problem, one), one, operands, call);
        }
        return;
      case Pass::bias_gradient:
        return cuda::bias_gradient(problem, read.y, written.bias, options(call));
    }
  }

 private:
  static constexpr const char* kNoCode = "tileconv has no code for this GPU and its driver";
  static constexpr const char* kRemedy = "Build it with this GPU in TORCH_CUDA_ARCH_LIST";

  // The device must be current. Each thread asks it once.
  static int architecture(c10::Device device) {
    thread_local std::map<c10::DeviceIndex, int> known;
    if (!known.contains(device.index()))
      known.emplace(device.index(), cuda::current_architecture());
    return known[device.index()];
  }

  static void* stream_of(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  }

  static cuda::Options options(const Call& call) {
    const c10::Device device = call.device;
    TORCH_CHECK(architecture(device) != 0, kNoCode, ", ", device, ". ", kRemedy);
    return {.architecture = architecture(device),
            .allow_tf32 = at::globalContext().allowTF32CuDNN(at::Float32Op::CONV),
            .family = call.overrides.family,
            .stream = stream_of(device),
            // torch's allocator reuses memory in the order of the stream that asked for it, so the
            // scratch may go while its kernels are still queued. It also knows a graph's own pool.
            .allocate = [device, scratch = at::Tensor()](Index bytes) mutable {
              scratch.reset();
              scratch = at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte));
              return scratch.mutable_data_ptr();
            }};
  }

  mutable GpuDefault rules_;
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace tileconv::aten
