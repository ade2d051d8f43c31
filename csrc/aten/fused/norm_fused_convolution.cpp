#include "aten/fused/norm_fused_convolution.h"

#include <algorithm>
#include <limits>

#include "aten/operators.h"
#include "aten/passes.h"
#include "aten/results.h"
#include "cpu/fusion.h"
#include "cpu/runtime/pages.h"

namespace tileconv::aten::fused {
namespace {

cpu::Options options_of(const Geometry& geometry, bool corrects = false) {
  return {.algorithm = on_cpu(geometry.algorithm), .corrects = corrects};
}

void* prepared(const at::Tensor& result) {
  if (result.defined()) cpu::advise_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result_or_null(result);
}

auto with_scratch_for(const at::Tensor& input, const at::Tensor& weight, auto run) try {
  return run();
} catch (const std::bad_alloc&) {
  report_no_scratch(input, weight);
}

GradientMask mask_of(Wanted wanted) {
  return {wanted[kNormInput] || wanted[kNormWeight] || wanted[kNormBias],
          wanted[FusedConvolution::kConvWeight], wanted[FusedConvolution::kConvBias]};
}

// As far as the forward pass can tell. The backward pass manages without, if need be.
bool can_correct(Problem problem, const Geometry& geometry) {
  problem.x_gradient = problem.x;
  problem.w_gradient = problem.w;
  return cpu::fusible(problem, Pass::both_gradients, options_of(geometry, true)).correction;
}

at::Tensor linked_moments(const cpu::Moments* moments, Index channels) {
  at::Tensor rows = empty_result({cpu::kCoefficients, channels}, at::kDouble);
  auto* const first = rows.mutable_data_ptr<double>();
  std::fill_n(first, rows.numel(), std::numeric_limits<double>::quiet_NaN());
  if (moments != nullptr) moments->add_up(first);
  return rows;
}

}  // namespace

// What the layer reads in one pass.
class FusedConvolution::Input {
 public:
  Input(at::Tensor x, std::unique_ptr<InputStep> step) : x(std::move(x)), step(std::move(step)) {}

  cpu::Options options_for(const Problem& problem, Pass pass, const cpu::Options& options,
                           const at::Tensor& grad = {}) const {
    // A prologue takes no groups of several channels.
    if (step && (!step->channels_last() || problem.groups > 1)) return options;
    const auto lens = step ? std::make_optional(step->prologue()) : std::nullopt;
    return cpu::with_densities(options, problem, pass,
                               {.x = x.const_data_ptr(), .y = data_or_null(grad)},
                               lens ? &*lens : nullptr);
  }
  // Null unless the plan can apply the step.
  cpu::Prologue* choose_prologue(const cpu::Fusible& fusible) {
    if (step && fusible.prologue && step->channels_last()) prologue.emplace(step->prologue());
    return prologue ? &*prologue : nullptr;
  }
  // What to give a pass with that prologue.
  const void* data() { return (prologue ? x : whole()).const_data_ptr(); }
  // After the step.
  const at::Tensor& whole() {
    if (!step) return x;
    if (!whole_.defined()) {
      whole_ = empty_result(x.sizes(), x.scalar_type(), step->channels_last());
      step->apply(x.const_data_ptr(), whole_.mutable_data_ptr());
    }
    return whole_;
  }

  const at::Tensor x;
  const std::unique_ptr<InputStep> step;
  std::optional<cpu::Prologue> prologue;

 private:
  at::Tensor whole_;
};

// What the norm after it has left to do.
class FusedConvolution::Deferred {
 public:
  Deferred(const TensorList& grads, const Saved& saved)
      : y_(dense(checked(saved.result, grads), true)),
        gated_(dense(grads[kLinkedAlias], true)),
        correction_(
            {dtype_of(y_), y_.size(0), y_.size(1), y_.numel() / (y_.size(0) * y_.size(1)), true},
            dense(grads[kLinkedMoments]).const_data_ptr<double>(), y_.const_data_ptr(),
            {thread_count()}) {}

  const at::Tensor& gated() const { return gated_; }
  cpu::Correction in_tiles() const { return correction_.in_tiles(); }
  at::Tensor corrected() const {
    at::Tensor result = empty_result(y_.sizes(), y_.scalar_type(), true);
    correction_.apply(gated_.const_data_ptr(), result.mutable_data_ptr());
    return result;
  }

 private:
  static const at::Tensor& checked(const at::Tensor& y, const TensorList& grads) {
    TORCH_CHECK(
        grads.size() == kLinks && grads[kLinkedMoments].defined() && grads[kLinkedAlias].defined(),
        "only a batch norm may use a convolution's links");
    TORCH_CHECK(has_kernels_for({y, grads[kLinkedAlias], grads[kLinkedMoments]}),
                "a convolution's saved output came back as a ", y.toString(),
                " that the kernels can't read");
    return y;
  }

  const at::Tensor y_, gated_;
  const cpu::DeferredCorrection correction_;
};

at::Tensor FusedConvolution::forward(const TensorList& operands, Wanted wanted, Saved& saved) {
  const at::Tensor x = x_of(saved);
  const at::Tensor &weight = operands[kConvWeight], bias = dense(operands[kConvBias]);
  saved.operands[kConvBias].reset();
  prepare(x, wanted, saved);
  Input input(x, step_of(saved));
  if (!may_fuse(x)) return convolution(input.whole(), weight, bias, settings_.view());

  const Geometry geometry = check_arguments(x, weight, bias, settings_.view());
  at::Tensor output = empty_output(x, geometry);
  const Problem problem = problem_of(x, weight, output, geometry);
  const cpu::Options options = input.options_for(problem, Pass::forward, options_of(geometry));
  const cpu::Fusible fusible = cpu::fusible(problem, Pass::forward, options);
  cpu::Moments moments;
  cpu::Fusion fusion{input.choose_prologue(fusible),
                     offers_ && fusible.moments ? &moments : nullptr};
  const auto run_fused = [&] {
    const Operands places{
        {.x = input.data(), .w = weight.const_data_ptr(), .bias = data_or_null(bias)},
        {.y = prepared(output)}};
    return cpu::run_fused(fusion, problem, Pass::forward, places, options, thread_count());
  };
  if ((fusion.prologue == nullptr && fusion.moments == nullptr) ||
      !with_scratch_for(x, weight, run_fused)) {
    fusion = {};
    output.reset();
    output = run_real_forward(input.whole(), weight, bias, geometry);
  }

  // A checkpoint wants the same tensors saved again, also if a weight was unfrozen in between.
  if (offers_ && wanted.any() && is_channels_last(output) && can_correct(problem, geometry))
    saved.result = output;
  const GradientMask mask = mask_of(wanted);
  const bool corrects = saved.result.defined() && mask[kInput] && mask[kWeight];
  if (fusion.moments != nullptr || corrects)
    offered_ = {linked_moments(fusion.moments, output.size(1))};
  if (corrects) offered_.push_back(output.alias());
  return output;
}

TensorList FusedConvolution::backward_of_all(const TensorList& grads, const Saved& saved,
                                             Wanted wanted) const {
  if (grads[kLinkedOutput].defined()) return Operation::backward_of_all(grads, saved, wanted);
  const Deferred deferred(grads, saved);
  return backward_with(deferred.gated(), &deferred, saved, wanted);
}

at::Tensor FusedConvolution::joined(const TensorList& grads, const Saved& saved) const {
  const at::Tensor corrected = Deferred(grads, saved).corrected();
  return grads[kLinkedOutput].defined() ? corrected.add(grads[kLinkedOutput]) : corrected;
}

at::Tensor FusedConvolution::replay(const Saved& saved) const {
  return convolution(replay_step(saved), saved.operands[kConvWeight], saved.operands[kConvBias],
                     settings_.view());
}

TensorList FusedConvolution::backward_with(const at::Tensor& grad, const Deferred* deferred,
                                           const Saved& saved, Wanted wanted) const {
  Input input(x_of(saved), step_of(saved));
  const at::Tensor &x = input.x, &weight = saved.operands[kConvWeight];
  const GradientMask mask = mask_of(wanted);
  std::optional<Gradients> of_layer;
  if (may_fuse(x) && mask[kInput] && mask[kWeight])
    of_layer = fused_gradients(grad, deferred, input, weight, mask);
  if (!of_layer) {
    input.prologue.reset();
    // Only the weight's gradient reads the values of the layer's input.
    of_layer =
        convolution_backward(deferred != nullptr ? deferred->corrected() : grad,
                             mask[kWeight] ? input.whole() : x, weight, settings_.view(), mask);
  }
  TensorList grads(kOperandCount);
  grads[kConvWeight] = (*of_layer)[kWeight];
  grads[kConvBias] = (*of_layer)[kBias];
  if (!input.step) {
    grads[kNormInput] = (*of_layer)[kInput];
  } else if (mask[kInput]) {
    input.step->backward(x, dense((*of_layer)[kInput], input.step->channels_last()),
                         input.prologue ? &*input.prologue : nullptr, saved, wanted, grads);
  }
  return grads;
}

// Nothing if the plan can't apply the correction, or has nothing to take in.
std::optional<Gradients> FusedConvolution::fused_gradients(const at::Tensor& grad,
                                                           const Deferred* deferred, Input& input,
                                                           const at::Tensor& weight,
                                                           GradientMask mask) const {
  const Geometry geometry = check_backward_arguments(grad, input.x, weight, settings_.view());
  Gradients grads = empty_gradients(input.x, weight, geometry, mask);
  const Problem problem = problem_of(input.x, weight, grad, geometry, grads);
  const cpu::Options options = input.options_for(problem, Pass::both_gradients,
                                                 options_of(geometry, deferred != nullptr), grad);
  const cpu::Fusible fusible = cpu::fusible(problem, Pass::both_gradients, options);
  const auto correction = deferred != nullptr ? std::optional(deferred->in_tiles()) : std::nullopt;
  const cpu::Fusion fusion{.prologue = input.choose_prologue(fusible),
                           .correction = correction ? &*correction : nullptr};
  if (correction ? !fusible.correction : fusion.prologue == nullptr) return {};
  const Operands places{
      {.x = input.data(), .w = weight.const_data_ptr(), .y = grad.const_data_ptr()},
      {.x = prepared(grads[kInput]),
       .w = prepared(grads[kWeight]),
       .bias = prepared(grads[kBias])}};
  const auto run_fused = [&] {
    return cpu::run_fused(fusion, problem, Pass::both_gradients, places, options, thread_count());
  };
  if (!with_scratch_for(input.x, weight, run_fused)) return {};
  return grads;
}

}  // namespace tileconv::aten::fused
