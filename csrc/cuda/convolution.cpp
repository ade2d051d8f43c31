// The four passes in terms of the two primitives.
#include "cuda/convolution.h"

#include <cstddef>
#include <vector>

#include "core/lowering.h"
#include "cuda/kernels.h"
#include "cuda/planner.h"

namespace tileconv::cuda {
namespace {

void correlate(std::span<const Correlation> phases, const Options& options) {
  if (prefers_depthwise(phases[0].problem, options) && correlate_depthwise(phases, options)) return;
  correlate_gemm(phases, options);
}

bool try_stencil(const Problem& problem, Pass pass, const void* x, const void* w, const void* bias,
                 const void* y, const Options& options) {
  std::optional<StencilPlan> stencil = choose_stencil(problem, pass, x, y, options);
  if (!stencil) return false;
  stencil->w = w;
  stencil->bias = bias;
  correlate_stencil(*stencil, options);
  return true;
}

PartialSums reduce(const Problem& problem, const void* x, const void* y, const Options& options) {
  if (const auto stencil = choose_stencil(problem, Pass::weight_gradient, x, y, options)) {
    return reduce_stencil(*stencil, options);
  }
  const std::optional<PartialSums> sums =
      prefers_depthwise(problem, options) ? reduce_depthwise(problem, x, y, options) : std::nullopt;
  return sums ? *sums : reduce_gemm(problem, x, y, options);
}

}  // namespace

void forward(const Problem& problem, const void* x, const void* w, const void* bias, void* y,
             const Options& options) {
  if (problem.batch == 0 || problem.out_channels == 0) return;
  if (volume(problem.extents(&Axis::output)) == 0) return;
  if (try_stencil(problem, Pass::forward, x, w, bias, y, options)) return;
  const Correlation whole{problem, x, w, bias, y};
  correlate({&whole, 1}, options);
}

void input_gradient(const Problem& problem, const void* y, const void* w, const void* bias, void* x,
                    const Options& options) {
  if (problem.batch == 0 || problem.in_channels == 0) return;
  if (try_stencil(problem, Pass::input_gradient, x, w, bias, y, options)) return;
  const Index bytes = element_bytes(problem.dtype);
  const Index count = phase_count(problem);
  std::vector<Correlation> phases;
  for (Index index = 0; index < count; ++index) {
    const Phase phase = input_gradient_phase(problem, index);
    // Without output channels, w may be null.
    const Index weight_offset = problem.out_channels == 0 ? 0 : phase.weight_offset;
    phases.push_back({phase.problem, y, static_cast<const std::byte*>(w) + weight_offset * bytes,
                      bias, static_cast<std::byte*>(x) + phase.output_offset * bytes});
    if (phases.size() < kPhasesPerLaunch && index + 1 < count) continue;
    correlate(phases, options);
    phases.clear();
  }
}

void weight_gradient(const Problem& problem, const void* x, const void* y, void* w, void* bias,
                     const Options& options) {
  if (problem.out_channels == 0) return;
  merge_partial_sums(problem, reduce(problem, x, y, options), w, bias, options);
}

void bias_gradient(const Problem& problem, const void* y, void* bias, const Options& options) {
  // The weight gradient of one wide group that has no input channels.
  Problem without_weights = problem;
  without_weights.out_channels *= problem.groups;
  without_weights.groups = 1;
  without_weights.in_channels = 0;
  for (Axis& axis : without_weights.axes) axis = {.input = axis.output, .output = axis.output};
  weight_gradient(without_weights, nullptr, y, nullptr, bias, options);
}

}  // namespace tileconv::cuda
