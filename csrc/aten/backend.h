// All that the operators know of a device: its passes, its planner and its hand-over rule.
//
// The passes have the contract of cpu/plan/pass_plan.h. The problem is checked, the results are
// allocated, and the tensors' device is the current one.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <string_view>

#include "core/plan.h"
#include "core/problem.h"
#include "cpu/base/vector_axis.h"

namespace tileconv::aten {

// What a test may force. A backend ignores what means nothing to it.
struct Overrides {
  std::optional<Family> family;
  std::string isa;
  std::optional<cpu::VectorAxis> vectors;
};

// How and where one call runs.
struct Call {
  c10::Device device;
  Algorithm algorithm;
  const Overrides& overrides;
};

// What a hand-over may depend on. The problem's strides are not set yet, so a forward pass and its
// backward pass get the same answer.
struct Layer {
  const Problem& problem;
  at::ScalarType type;
  bool transposed, channels_last;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Why torch should run this layer, or nothing if we should. Asked under "auto" alone.
  virtual std::string_view hand_over_reason(const Layer& /*layer*/, c10::Device /*device*/) const {
    return {};
  }
  virtual Plan plan(const Problem& problem, Pass pass, const Call& call) const = 0;

  virtual void run(const Problem& problem, Pass pass, const Operands& operands,
                   const Call& call) const = 0;

  // Sees each fresh result before a pass writes it.
  virtual void prepare_result(void* /*data*/, std::size_t /*bytes*/) const {}
};

// Null where this build has no kernels.
const Backend* backend_for(c10::DeviceType type);

}  // namespace tileconv::aten
