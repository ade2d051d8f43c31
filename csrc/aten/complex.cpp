#include "aten/complex.h"

#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>

#include "aten/passes.h"
#include "aten/results.h"

namespace tileconv::aten {
namespace {

struct Parts {
  explicit Parts(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    re = at::real(tensor);
    im = at::imag(tensor);
  }
  at::Tensor re, im;
};

}  // namespace

at::Tensor complex_forward(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const Settings& settings,
                           const Geometry& geometry, const Overrides& overrides) {
  const Parts x(input), w(weight), b(bias);
  const auto product = [&](const at::Tensor& x_part, const at::Tensor& w_part,
                           const at::Tensor& b_part = {}) {
    return run_forward(x_part, w_part, b_part, settings, overrides);
  };
  at::Tensor output = empty_output(input, geometry);
  const Parts y(output);
  y.re.copy_(product(x.re, w.re, b.re).sub_(product(x.im, w.im)));
  y.im.copy_(product(x.re, w.im, b.im).add_(product(x.im, w.re)));
  return output;
}

Gradients complex_backward(const at::Tensor& grad_output, const at::Tensor& input,
                           const at::Tensor& weight, const Settings& settings,
                           const Geometry& geometry, GradientMask mask,
                           const Overrides& overrides) {
  const Parts g(grad_output), x(input), w(weight);
  const GradientMask without_bias = {mask[kInput], mask[kWeight], false};
  const Gradients re_re = run_backward(g.re, x.re, w.re, settings, mask, overrides);
  const Gradients im_re = run_backward(g.im, x.re, w.re, settings, mask, overrides);
  const Gradients re_im = run_backward(g.re, x.im, w.im, settings, without_bias, overrides);
  const Gradients im_im = run_backward(g.im, x.im, w.im, settings, without_bias, overrides);

  Gradients grads = empty_gradients(input, weight, geometry, mask);
  for (const Operand operand : {kInput, kWeight, kBias}) {
    if (!mask[operand]) continue;
    if (without_bias[operand]) {
      re_re[operand].add_(im_im[operand]);
      im_re[operand].sub_(re_im[operand]);
    }
    const Parts grad(grads[operand]);
    grad.re.copy_(re_re[operand]);
    grad.im.copy_(im_re[operand]);
  }
  return grads;
}

}  // namespace tileconv::aten
