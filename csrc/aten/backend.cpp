#include "aten/backend.h"

#include <ATen/Parallel.h>

#include "aten/cuda_backend.h"
#include "aten/rehearsal.h"
#include "cpu/convolution.h"

namespace tileconv::aten {
namespace {

class CpuBackend final : public Backend {
 public:
  Plan plan(const Problem& problem, Pass pass, const Call& call) const override {
    return cpu::plan(problem, pass, options(call));
  }
  void run(const Problem& problem, Pass pass, const Operands& operands,
           const Call& call) const override {
    cpu::run(problem, pass, operands, options(call),
             at::in_parallel_region() ? 1 : at::get_num_threads());
  }
  void prepare_result(void* data, std::size_t bytes) const override {
    cpu::advise_huge_pages(data, bytes);
  }

 private:
  static cpu::Options options(const Call& call) {
    return {.algorithm = call.algorithm,
            .family = call.overrides.family,
            .isa = call.overrides.isa,
            .vectors = call.overrides.vectors};
  }
};

}  // namespace

const Backend* backend_for(c10::DeviceType type) {
  static const CpuBackend cpu_backend;
  if (type == c10::DeviceType::CPU) {
    const Backend* const rehearsing = rehearsing_backend();
    return rehearsing != nullptr ? rehearsing : &cpu_backend;
  }
#ifdef TILECONV_HAS_CUDA
  if (type == c10::DeviceType::CUDA) return &cuda_backend();
#endif
  return nullptr;
}

}  // namespace tileconv::aten
