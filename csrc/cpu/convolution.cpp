#include "cpu/convolution.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/depthwise_backward.h"
#include "cpu/folding.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/pieces.h"
#include "cpu/planner.h"

namespace tileconv::cpu {
namespace {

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
  return sweeps_at_once(problem) && !has_no_positions(problem, Pass::input_gradient) &&
         !has_no_positions(problem, Pass::forward);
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

Choice choose_for(Job& job, const Problem& problem, Pass pass, const Options& options,
                  bool non_finite) {
  const Choice choice = choose(job, pass, options, winograd_allowed(problem, options), non_finite);
  job.lanes = choice.lanes;
  job.cycles = choice.cycles;
  return choice;
}

void run(const Problem& problem, Pass pass, const Operands& operands, const Options& options) {
  Job job = make_job(problem, pass, operands, options);
  for (const bool again : {false, true}) {
    const Choice choice = choose_for(job, problem, pass, options, again);
    if (driver_for(choice.family, pass).run(job, threads_for(job.cycles, options.threads))) return;
  }
  throw std::logic_error("the planner chose a driver that refuses NaN for the second attempt too");
}

Operands operands_of(const Problem& problem, const void* x, const void* w, const void* y,
                     const void* bias) {
  const DType dtype = problem.dtype;
  return {{x, dtype}, {w, dtype}, {y, dtype}, {bias, dtype}};
}

Plan plan_whole(const Problem& problem, Pass pass, const Options& options) {
  Job job =
      make_job(problem, pass, operands_of(problem, nullptr, nullptr, nullptr, nullptr), options);
  const Choice choice = choose_for(job, problem, pass, options, false);
  Plan result = driver_for(choice.family, pass).describe(job);
  result.family = choice.family;
  const Correlation& correlation = job.correlation;
  result.multiplications =
      static_cast<double>(volume(correlation.extents())) * static_cast<double>(correlation.taps()) *
      static_cast<double>(problem.groups * problem.in_channels * problem.out_channels);
  result.reason = reason_for(choice, job, pass, winograd_allowed(problem, options));
  return result;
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
  if (pass != Pass::input_gradient) return plan_whole(folded(problem, pass).problem, pass, options);
  const Pieces pieces(problem);
  const Piece middle = pieces[pieces.count() / 2];
  Plan result = plan_whole(middle.problem, middle.pass, options);
  if (pieces.count() > 1)
    result.tiles += ", in each of " + std::to_string(pieces.count()) + " pieces";
  result.tasks *= pieces.count();
  result.multiplications *= static_cast<double>(pieces.count());
  if (may_sweep_at_once(problem) && result.family == Family::depthwise) {
    result.reason += "; the weight gradient, if wanted too, comes from the same sweep";
  }
  return result;
}

void forward(const Problem& problem, const void* x, const void* w, const void* bias, void* y,
             const Options& options) {
  if (has_no_positions(problem, Pass::forward)) return;
  run(folded(problem, Pass::forward).problem, Pass::forward, operands_of(problem, x, w, y, bias),
      options);
}

void input_gradient(const Problem& problem, const void* y, const void* w, const void* bias, void* x,
                    const Options& options) {
  if (has_no_positions(problem, Pass::input_gradient)) return;
  const Operands operands = operands_of(problem, x, w, y, bias);
  const Pieces pieces(problem);
  // Many pieces run side by side, and a few one after the other, each on all threads.
  const bool side_by_side = pieces.count() >= Index{4} * options.threads;
  Options each = options;
  if (side_by_side) each.threads = 1;
  for_each_task(pieces.count(), side_by_side ? options.threads : 1, [&](Index index) {
    const Piece piece = pieces[index];
    const Problem& part = piece.problem;
    const bool forward = piece.pass == Pass::forward;
    const Index channels = part.groups * (forward ? part.out_channels : part.in_channels);
    const std::vector<std::byte> own_bias =
        mapped_bias(operands.bias, piece.channels, bias ? channels : 0);
    Operands moved{operands.x + piece.result_offset,
                   operands.w + piece.weight_offset,
                   operands.y,
                   {bias ? own_bias.data() : nullptr, part.dtype}};
    if (forward) std::swap(moved.x, moved.y);
    run(part, piece.pass, moved, each);
  });
}

void weight_gradient(const Problem& problem, const void* x, const void* y, void* w, void* bias,
                     const Options& options) {
  const Operands operands = operands_of(problem, x, w, y, bias);
  if (!has_no_positions(problem, Pass::weight_gradient)) {
    return run(folded(problem, Pass::weight_gradient).problem, Pass::weight_gradient, operands,
               options);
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
