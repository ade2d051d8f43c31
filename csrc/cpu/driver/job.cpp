#include "cpu/driver/job.h"

namespace tileconv::cpu {

Job::Job(const Kernels& kernels, const Problem& given, Pass pass)
    : kernels(kernels),
      problem(simplified(given)),
      pass(pass),
      correlation(pass == Pass::forward || pass == Pass::weight_gradient
                      ? forward_correlation(problem)
                      : input_gradient_correlation(problem)) {}

Views Job::views(const Operands& operands) const {
  const auto bind = [this](const void* input, const void* weights, const void* output,
                           const void* bias) {
    return Views{{correlation.input, input},
                 {correlation.weights, weights},
                 {correlation.output, output},
                 {correlation.bias, bias}};
  };
  const auto& [read, written] = operands;
  if (pass == Pass::forward) return bind(read.x, read.w, written.y, read.bias);
  if (pass == Pass::weight_gradient) return bind(read.x, written.w, read.y, written.bias);
  Views views = bind(read.y, read.w, written.x, read.bias);
  if (pass == Pass::both_gradients)
    views.output = {x_layout(problem, problem.x_gradient), written.x};
  return views;
}

}  // namespace tileconv::cpu
