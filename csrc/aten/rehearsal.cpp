#include "aten/rehearsal.h"

#include <c10/util/Exception.h>

#include <memory>

#include "aten/gpu_default.h"

namespace tileconv::aten {
namespace {

class Rehearsal final : public Backend {
 public:
  Rehearsal(const Backend& cpu, std::string_view role)
      : cpu_(cpu), captures_(role == "capturing gpu"), is_faulty_(role == "faulty gpu") {
    TORCH_CHECK_VALUE(captures_ || is_faulty_ || role == "gpu", "there is no role '", role, "'");
  }

  std::string_view hand_over_reason(const Layer& layer, c10::Device device) const override {
    return rules_.hand_over_reason(layer, device, [this](const auto& check) {
      if (!captures_) check();
      return !captures_;
    });
  }
  Plan plan(const Problem& problem, Pass pass, const Call& call) const override {
    return cpu_.plan(problem, pass, call);
  }
  // The fault is as small as can be: in float32, one weight's gradient is off.
  void run(const Problem& problem, Pass pass, const Operands& operands,
           const Call& call) const override {
    cpu_.run(problem, pass, operands, call);
    if (is_faulty_ && problem.dtype == DType::float32 && operands.written.w != nullptr) {
      *static_cast<float*>(operands.written.w) += 1;
    }
  }

 private:
  const Backend& cpu_;
  const bool captures_, is_faulty_;
  mutable GpuDefault rules_;
};

std::unique_ptr<Rehearsal> rehearsal;

}  // namespace

void rehearse(std::string_view role) {
  rehearsal.reset();
  if (!role.empty()) rehearsal = std::make_unique<Rehearsal>(*backend_for(c10::kCPU), role);
}

const Backend* rehearsing_backend() { return rehearsal.get(); }

}  // namespace tileconv::aten
