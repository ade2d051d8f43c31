// A convolution that takes in the elementwise step before it, or part of the batch norm after it,
// or both. norm.h says what it offers to that norm.
//
// Depthwise and pointwise layers apply the step to each tile as they read it. For the others, the
// step's result lives while they run, and is computed again for the weight's gradient.
#pragma once

#include <memory>
#include <utility>

#include "aten/fused/norm.h"
#include "aten/fused/tensors.h"
#include "aten/geometry.h"

namespace tileconv::aten::fused {

// A Settings that owns its lists.
struct KeptSettings {
  explicit KeptSettings(const Settings& given)
      : stride(given.stride),
        padding(given.padding),
        dilation(given.dilation),
        output_padding(given.output_padding),
        transposed(given.transposed),
        groups(given.groups),
        algorithm(given.algorithm) {}

  Settings view() const {
    return {stride, padding, dilation, transposed, output_padding, groups, algorithm};
  }

  c10::SymDimVector stride, padding, dilation, output_padding;
  bool transposed;
  c10::SymInt groups;
  std::string algorithm;
};
// In the schemas, up to the groups.
inline constexpr std::string_view kShapeArguments =
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] "
    "output_padding, ";

// The kernels of the step before the convolution, for one pass.
class InputStep {
 public:
  virtual ~InputStep() = default;
  virtual bool channels_last() const = 0;  // The layout of its tensors, which are dense.
  virtual void apply(const void* x, void* result) const = 0;
  virtual cpu::Prologue prologue() const = 0;
  // Gives the step's operands their gradients. `grad` is that of its result, and may be
  // overwritten. `prologue` is null, unless it has gated that.
  virtual void backward(const at::Tensor& x, const at::Tensor& grad, const cpu::Prologue* prologue,
                        const Saved& saved, Wanted wanted, TensorList& grads) = 0;
};

// A step's operands are those of a norm, or some of them.
class FusedConvolution : public Operation {
 public:
  enum : std::uint8_t { kConvWeight = kNormOperands, kConvBias, kOperandCount };

  FusedConvolution(const Settings& settings, bool offers) : settings_(settings), offers_(offers) {}

  at::Tensor forward(const TensorList& operands, Wanted wanted, Saved& saved) final;
  TensorList further_results(const at::Tensor& /*result*/) final {
    return std::exchange(offered_, {});
  }
  TensorList backward(const at::Tensor& grad, const Saved& saved, Wanted wanted) const final {
    return backward_with(grad, nullptr, saved, wanted);
  }
  TensorList backward_of_all(const TensorList& grads, const Saved& saved,
                             Wanted wanted) const final;
  at::Tensor joined(const TensorList& grads, const Saved& saved) const final;
  at::Tensor replay(const Saved& saved) const final;

 protected:
  // The input, dense if there is a step.
  virtual at::Tensor x_of(const Saved& saved) const = 0;
  // Comes first in the forward pass.
  virtual void prepare(const at::Tensor& /*x*/, Wanted /*wanted*/, Saved& /*saved*/) {}
  virtual std::unique_ptr<InputStep> step_of(const Saved& /*saved*/) const { return nullptr; }
  virtual at::Tensor replay_step(const Saved& saved) const { return saved.operands[kNormInput]; }

 private:
  class Deferred;
  class Input;

  bool may_fuse(const at::Tensor& x) const {
    return !settings_.transposed && x.itemsize() > 2 && (offers_ || is_channels_last(x));
  }
  TensorList backward_with(const at::Tensor& grad, const Deferred* deferred, const Saved& saved,
                           Wanted wanted) const;
  std::optional<Gradients> fused_gradients(const at::Tensor& grad, const Deferred* deferred,
                                           Input& input, const at::Tensor& weight,
                                           GradientMask mask) const;

  const KeptSettings settings_;
  const bool offers_;
  TensorList offered_;  // From `forward` until they are asked for.
};

}  // namespace tileconv::aten::fused
