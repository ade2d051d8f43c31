// All that the operators know of a device: its four passes, its planner and its hand-over rule.
//
// The passes have the contract of cpu/convolution.h. The problem is checked, the results are
// allocated, and the tensors' device is the current one.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>
#include <string_view>

#include "core/plan.h"
#include "core/problem.h"

namespace tileconv::aten {

// What a test may force. A backend ignores what means nothing to it.
struct Overrides {
  std::optional<Family> family;
  std::string isa;
};

// How and where one call runs.
struct Call {
  c10::Device device;
  Algorithm algorithm;
  const Overrides& overrides;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Why torch should run this problem, or nothing if we should. Asked under "auto" alone. The
  // strides are not set yet, so a forward pass and its backward pass get the same answer.
  virtual std::string_view hand_over_reason(const Problem& problem) const = 0;
  virtual Plan plan(const Problem& problem, Pass pass, const Call& call) const = 0;

  virtual void forward(const Problem& problem, const void* x, const void* w, const void* bias,
                       void* y, const Call& call) const = 0;
  virtual void input_gradient(const Problem& problem, const void* y, const void* w,
                              const void* bias, void* x, const Call& call) const = 0;
  virtual void weight_gradient(const Problem& problem, const void* x, const void* y, void* w,
                               void* bias, const Call& call) const = 0;
  // Both of the above at once, where that is faster. False if they are still to be run.
  virtual bool try_both_gradients(const Problem& /*problem*/, const void* /*x*/, const void* /*w*/,
                                  const void* /*y*/, const GradientBuffers& /*gradients*/,
                                  const Call& /*call*/) const {
    return false;
  }
  virtual void bias_gradient(const Problem& problem, const void* y, void* bias,
                             const Call& call) const = 0;

  // Sees each fresh result before a pass writes it.
  virtual void prepare_result(void* /*data*/, std::size_t /*bytes*/) const {}
};

// Null where this build has no kernels.
const Backend* backend_for(c10::DeviceType type);

}  // namespace tileconv::aten
