// A convolution that applies a norm on the way, against the same two in passes of their own.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "cpu/after_norm.h"
#include "cpu/convolution.h"
#include "cpu/norm/norm.h"
#include "guarded_tensor.h"
#include "random_problem.h"

namespace tileconv::test {

class PrologueCase {
 public:
  explicit PrologueCase(Index seed) : random_(seed), guard_end_(seed % 2 == 0) {
    for (GuardedTensor* tensor : {&x_, &w_, &grad_, &weight_, &bias_}) {
      for (const Index offset : tensor->offsets()) tensor->set(offset, 2 * random_.uniform());
    }
  }

  // What is wrong, if anything. Counts the passes that took the prologue.
  std::string check(const std::string& isa, Index& taken) {
    const cpu::Options options{.algorithm = Algorithm::direct, .family = family_, .isa = isa};
    std::vector<double> statistics(2 * channels_, 0.5);
    if (norm_.measures) measure_statistics(norm_, x_.data(), statistics.data(), {1, isa});
    cpu::Norm norm(norm_, statistics.data(), address(weight_), address(bias_), {1, isa});
    const cpu::NormGradients grads{x_grad_.data(), nullptr, address(weight_grad_),
                                   address(bias_grad_)};
    const auto operands = [&](Pass pass, const GuardedTensor& x) -> Operands {
      if (pass == Pass::forward) return {{.x = x.data(), .w = w_.data()}, {.y = y_.data()}};
      return {{x.data(), w_.data(), grad_.data()}, {x_grad_.data(), w_grad_.data()}};
    };
    norm.forward(x_.data(), nullptr, activated_.data());
    for (const Pass pass : {Pass::forward, Pass::both_gradients}) {
      Problem problem = problem_;
      if (pass != Pass::forward)
        std::tie(problem.x_gradient, problem.w_gradient) = std::tie(problem.x, problem.w);
      cpu::run(problem, pass, operands(pass, activated_), options, 1);
      if (pass != Pass::forward) norm.backward(x_.data(), nullptr, x_grad_.data(), grads);
      const std::vector<double> apart = take_results(pass);
      std::vector<double> first;
      for (const Index threads : {Index{1}, random_.pick<Index>({2, 3, 16})}) {
        cpu::Prologue prologue = norm.prologue();
        if (!run_after(prologue, problem, pass, operands(pass, x_), options,
                       static_cast<int>(threads)))
          break;
        if (pass != Pass::forward) norm.backward_after(prologue, x_.data(), x_grad_.data(), grads);
        const std::vector<double> fused = take_results(pass);
        if (pass == Pass::forward ? fused != apart : !is_near(fused, apart))
          return "a prologue changes a result";
        if (threads == 1) first = fused;
        if (fused != first) return "the bits after a prologue depend on the threads";
        taken += threads == 1 ? 1 : 0;
      }
    }
    return {};
  }

 private:
  static ActivationStrides channels_last(Index channels, const Extents& size) {
    return {
        channels * volume(size), 1, {channels * size[2] * size[1], channels * size[2], channels}};
  }

  Problem draw_problem() {
    const bool depthwise = family_ == Family::depthwise;
    Problem p{.dtype = random_.one_in(4) ? DType::float64 : DType::float32,
              .batch = random_.between(1, 3),
              .groups = depthwise ? channels_ : 1,
              .in_channels = depthwise ? 1 : channels_,
              .out_channels = depthwise ? 1 : random_.pick({5, 8, 16})};
    const Index rank = random_.between(1, 3), longest = rank == 1 ? 2000 : rank == 2 ? 40 : 11;
    for (Index a = kAxes - rank; a < kAxes; ++a) {
      Axis& axis = p.axes[a];
      if (depthwise)
        axis = {1, 1, random_.pick({2, 3, 3, 5}), random_.pick({1, 1, 2, 3}),
                random_.pick({1, 1, 2})};
      const Index span = (axis.kernel - 1) * axis.dilation;
      axis.pad = random_.between(0, span);
      axis.input = span + random_.between(2, channels_ > 200 ? 4 : longest);
      axis.output = (axis.input + 2 * axis.pad - span - 1) / axis.stride + 1;
    }
    p.x = channels_last(channels_, p.extents(&Axis::input));
    p.y = channels_last(p.groups * p.out_channels, p.extents(&Axis::output));
    p.w = {depthwise ? p.taps() : 0,
           p.in_channels * p.taps(),
           p.taps(),
           {p.axes[1].kernel * p.axes[2].kernel, p.axes[2].kernel, 1}};
    return p;
  }

  GuardedTensor tensor(const Shape& shape) const { return {problem_.dtype, shape, guard_end_}; }
  cpu::Address address(const GuardedTensor& tensor) const {
    return {tensor.data(), problem_.dtype};
  }

  // The values of each tensor, in units of its largest. Clears the tensors.
  std::vector<double> take_results(Pass pass) {
    std::vector<double> values;
    for (GuardedTensor* result :
         pass == Pass::forward ? std::vector{&y_}
                               : std::vector{&x_grad_, &w_grad_, &weight_grad_, &bias_grad_}) {
      double largest = 1;
      for (const Index at : result->offsets())
        largest = std::max(largest, std::abs(result->get(at)));
      for (const Index at : result->offsets()) values.push_back(result->get(at) / largest);
      result->clear();
    }
    return values;
  }

  bool is_near(const std::vector<double>& found, const std::vector<double>& expected) const {
    const double noise = problem_.dtype == DType::float64 ? 1e-12 : 2e-5;
    return std::ranges::equal(found, expected,
                              [=](double a, double b) { return std::abs(a - b) <= noise; });
  }

  Random random_;
  const bool guard_end_;
  const Family family_ = random_.pick({Family::depthwise, Family::direct});
  const Index channels_ = random_.pick({7, 16, 20, 32, 48, 144, 1040});
  const Problem problem_ = draw_problem();
  const cpu::NormProblem norm_{
      .shape = {problem_.dtype, problem_.batch, channels_, volume(problem_.extents(&Axis::input)),
                true},
      .measures = !random_.one_in(4),
      .eps = 1e-3,
      .activation = {static_cast<ActivationKind>(random_.between(0, kActivationKinds - 1)), 0.25}};
  const Shape of_x_ = shape_of_x(problem_), of_y_ = shape_of_y(problem_),
              of_w_ = shape_of_w(problem_), of_channels_ = shape_of_bias(channels_);
  GuardedTensor x_ = tensor(of_x_), activated_ = tensor(of_x_), x_grad_ = tensor(of_x_);
  GuardedTensor y_ = tensor(of_y_), grad_ = tensor(of_y_), w_ = tensor(of_w_),
                w_grad_ = tensor(of_w_);
  GuardedTensor weight_ = tensor(of_channels_), weight_grad_ = tensor(of_channels_);
  GuardedTensor bias_ = tensor(of_channels_), bias_grad_ = tensor(of_channels_);
};

}  // namespace tileconv::test
