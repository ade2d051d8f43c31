#include "aten/backend.h"

#include <ATen/Parallel.h>

#include "aten/cuda_backend.h"
#include "cpu/convolution.h"

namespace tileconv::aten {
namespace {

class CpuBackend final : public Backend {
 public:
  std::string_view hand_over_reason(const Problem& /*problem*/) const override { return {}; }

  Plan plan(const Problem& problem, Pass pass, const Call& call) const override {
    return cpu::plan(problem, pass, options(call));
  }
  void forward(const Problem& problem, const void* x, const void* w, const void* bias, void* y,
               const Call& call) const override {
    cpu::forward(problem, x, w, bias, y, options(call));
  }
  void input_gradient(const Problem& problem, const void* y, const void* w, const void* bias,
                      void* x, const Call& call) const override {
    cpu::input_gradient(problem, y, w, bias, x, options(call));
  }
  void weight_gradient(const Problem& problem, const void* x, const void* y, void* w, void* bias,
                       const Call& call) const override {
    cpu::weight_gradient(problem, x, y, w, bias, options(call));
  }
  bool try_both_gradients(const Problem& problem, const void* x, const void* w, const void* y,
                          const GradientBuffers& gradients, const Call& call) const override {
    return cpu::try_both_gradients(problem, x, w, y, gradients, options(call));
  }
  void bias_gradient(const Problem& problem, const void* y, void* bias,
                     const Call& call) const override {
    cpu::bias_gradient(problem, y, bias, options(call));
  }
  void prepare_result(void* data, std::size_t bytes) const override {
    cpu::advise_huge_pages(data, bytes);
  }

 private:
  static cpu::Options options(const Call& call) {
    return {.algorithm = call.algorithm,
            .threads = at::in_parallel_region() ? 1 : at::get_num_threads(),
            .family = call.overrides.family,
            .isa = call.overrides.isa};
  }
};

}  // namespace

const Backend* backend_for(c10::DeviceType type) {
  static const CpuBackend cpu_backend;
  if (type == c10::DeviceType::CPU) return &cpu_backend;
#ifdef TILECONV_HAS_CUDA
  if (type == c10::DeviceType::CUDA) return &cuda_backend();
#endif
  return nullptr;
}

}  // namespace tileconv::aten
