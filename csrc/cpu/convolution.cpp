#include "cpu/convolution.h"

#include <algorithm>

#include "cpu/depthwise_backward.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/planner.h"

namespace tileconv::cpu {
namespace {

// A tile holds every phase of its positions. Beyond this, each phase is a pass of its own.
constexpr Index kMostPhases = 2048;

bool is_empty(const Problem& problem, Index channels, Index Axis::* length) {
  const Extents extents = problem.extents(length);
  return problem.batch == 0 || problem.groups == 0 || channels == 0 ||
         std::ranges::find(extents, 0) != extents.end();
}

// There is no position to tile, so the result is empty or, for weights, zero.
bool has_no_positions(const Problem& problem, Pass pass) {
  return pass == Pass::input_gradient ? is_empty(problem, problem.in_channels, &Axis::input)
                                      : is_empty(problem, problem.out_channels, &Axis::output);
}

bool may_sweep_at_once(const Problem& problem) {
  return sweeps_at_once(problem) && !has_no_positions(problem, Pass::input_gradient);
}

// Winograd's rounding noise would leak along a sequence, from its future into its past.
bool winograd_allowed(const Problem& problem, const Options& options) {
  return options.algorithm != Algorithm::direct && problem.rank > 1;
}

Job make_job(const Problem& given, Pass pass, const Operands& operands, const Options& options) {
  const Problem problem = simplified(given);
  return {kernels_for(options.isa, problem.dtype),
          pass == Pass::input_gradient ? input_gradient_correlation(problem, operands)
                                       : forward_correlation(problem, operands)};
}

Choice choose_for(Job& job, const Problem& problem, Pass pass, const Options& options, bool exact) {
  const Choice choice = choose(job, pass, options, winograd_allowed(problem, options), exact);
  job.lanes = choice.lanes;
  job.cycles = choice.cycles;
  return choice;
}

void run(const Problem& problem, Pass pass, const Operands& operands, const Options& options) {
  Job job = make_job(problem, pass, operands, options);
  for (const bool exact : {false, true}) {
    const Choice choice = choose_for(job, problem, pass, options, exact);
    if (driver_for(choice.family, pass).run(job, threads_for(job.cycles, options.threads))) return;
  }
}

Operands operands_of(const Problem& problem, const void* x, const void* w, const void* y,
                     const void* bias) {
  const DType dtype = problem.dtype;
  return {{x, dtype}, {w, dtype}, {y, dtype}, {bias, dtype}};
}

void store_zeros(const View& view) {
  for (Index group = 0; group < view.groups && view.data; ++group) {
    for (Index channel = 0; channel < view.channels; ++channel) {
      const Address first = view.data + group * view.group_stride + channel * view.channel_stride;
      for_each_position(view.size, [&](const Coordinates& at) {
        zero_elements(first + dot(at, view.stride), 1);
      });
    }
  }
}

}  // namespace

Plan plan(const Problem& problem, Pass pass, const Options& options) {
  if (has_no_positions(problem, pass)) return {.tiles = "none", .reason = "a tensor is empty"};
  if (pass == Pass::input_gradient && phase_count(problem) > kMostPhases) {
    return plan(input_gradient_phase(problem, 0).problem, Pass::forward, options);
  }
  Job job =
      make_job(problem, pass, operands_of(problem, nullptr, nullptr, nullptr, nullptr), options);
  const Choice choice = choose_for(job, problem, pass, options, false);
  Plan result = driver_for(choice.family, pass).describe(job);
  result.family = choice.family;
  result.reason = reason_for(choice, job, pass, winograd_allowed(problem, options));
  if (pass == Pass::input_gradient && may_sweep_at_once(problem) &&
      choice.family == Family::depthwise) {
    result.reason += "; the weight gradient, if wanted too, comes from the same sweep";
  }
  return result;
}

void forward(const Problem& problem, const void* x, const void* w, const void* bias, void* y,
             const Options& options) {
  if (has_no_positions(problem, Pass::forward)) return;
  run(problem, Pass::forward, operands_of(problem, x, w, y, bias), options);
}

void input_gradient(const Problem& problem, const void* y, const void* w, const void* bias, void* x,
                    const Options& options) {
  if (has_no_positions(problem, Pass::input_gradient)) return;
  const Operands operands = operands_of(problem, x, w, y, bias);
  if (phase_count(problem) <= kMostPhases)
    return run(problem, Pass::input_gradient, operands, options);
  for_each_task(phase_count(problem), options.threads, [&](Index index) {
    const Phase phase = input_gradient_phase(problem, index);
    Options alone = options;
    alone.threads = 1;
    run(phase.problem, Pass::forward,
        {operands.y, operands.w + phase.weight_offset, operands.x + phase.output_offset,
         operands.bias},
        alone);
  });
}

void weight_gradient(const Problem& problem, const void* x, const void* y, void* w, void* bias,
                     const Options& options) {
  const Operands operands = operands_of(problem, x, w, y, bias);
  if (!has_no_positions(problem, Pass::weight_gradient)) {
    return run(problem, Pass::weight_gradient, operands, options);
  }
  store_zeros(weight_view(problem, operands.w));
  store_zeros(bias_view(problem.groups, problem.out_channels, operands.bias));
}

bool try_both_gradients(const Problem& problem, const void* x, const void* w, const void* y,
                        const GradientBuffers& gradients, const Options& options) {
  if (!may_sweep_at_once(problem)) return false;
  Problem summed = problem;
  summed.w = gradients.w_strides;
  Job job = make_job(summed, Pass::input_gradient,
                     operands_of(problem, x, gradients.w, y, gradients.bias), options);
  if (choose_for(job, problem, Pass::input_gradient, options, false).family != Family::depthwise)
    return false;
  job.cycles *= 2;
  Problem written = problem;
  written.x = gradients.x_strides;
  written = simplified(written);
  return run_depthwise_backward(job, weight_view(written, {w, problem.dtype}),
                                x_view(written, {gradients.x, problem.dtype}),
                                threads_for(job.cycles, options.threads));
}

void bias_gradient(const Problem& problem, const void* y, void* bias, const Options& options) {
  // A depthwise weight gradient without input channels leaves just its sweep for the bias.
  Problem sums{.dtype = problem.dtype,
               .batch = problem.batch,
               .groups = problem.groups * problem.out_channels,
               .in_channels = 0,
               .x = problem.y,
               .y = problem.y};
  for (int a = 0; a < kAxes; ++a) sums.axes[a].input = sums.axes[a].output = problem.axes[a].output;
  weight_gradient(sums, y, y, nullptr, bias, options);
}

}  // namespace tileconv::cpu
