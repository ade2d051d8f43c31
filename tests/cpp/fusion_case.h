// A convolution that does part of the work of the norms beside it, against passes of their own.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cpu/convolution.h"
#include "cpu/fusion.h"
#include "cpu/norm/norm.h"
#include "guarded_tensor.h"
#include "random_problem.h"

namespace tileconv::test {

class FusionCase {
 public:
  explicit FusionCase(Index seed) : random_(seed), guard_end_(seed % 2 == 0) {
    for (GuardedTensor* tensor : {&x_, &w_, &gated_, &saved_y_, &weight_, &bias_, &layer_bias_}) {
      for (const Index offset : tensor->offsets()) tensor->set(offset, 2 * random_.uniform());
    }
  }

  using Counts = std::map<std::string, Index>;

  // What is wrong, if anything. Counts the parts that were fused.
  std::string check(const std::string& isa, Counts& fused) {
    options_.isa = isa;
    if (random_.one_in(2)) options_.densities = {1, 1};  // Then the products skip any zeros.
    std::vector<double> statistics(2 * norm_.groups(), 0.5);
    if (norm_.measures) measure_statistics(norm_, x_.data(), statistics.data(), {1, isa});
    cpu::Norm norm(norm_, statistics.data(), address(weight_), address(bias_), {1, isa});
    norm.forward(x_.data(), nullptr, activated_.data());
    const std::string fault = check_forward(norm, fused);
    return fault.empty() ? check_backward(norm, fused) : fault;
  }

 private:
  std::array<int, 2> thread_counts() { return {1, random_.pick({2, 3, 16})}; }

  std::string check_forward(const cpu::Norm& norm, Counts& counts) {
    const Pass pass = Pass::forward;
    const auto operands = [&](const GuardedTensor& x) -> Operands {
      return {{.x = x.data(), .w = w_.data(), .bias = layer_bias_.data()}, {.y = y_.data()}};
    };
    cpu::run(problem_, pass, operands(activated_), options_, 1);
    const std::vector<double> expected = moments_of_y(), apart = take_results(pass);
    const cpu::Fusible can = cpu::fusible(problem_, pass, options_);
    if (!can.prologue && !can.moments) return {};
    std::vector<double> totals(expected.size()), first;
    for (const int threads : thread_counts()) {
      cpu::Prologue prologue = norm.prologue();
      cpu::Moments moments;
      const cpu::Fusion fusion{can.prologue ? &prologue : nullptr,
                               can.moments ? &moments : nullptr};
      if (!run_fused(fusion, problem_, pass, operands(can.prologue ? x_ : activated_), options_,
                     threads) ||
          take_results(pass) != apart)
        return "fusing changes the output";
      if (!can.moments) continue;
      moments.add_up(totals.data());
      if (threads == 1) first = totals;
      if (totals != first) return "the moments depend on the threads";
      const double positions = cpu::real(after_.values_of_entry());
      for (Index c = 0; c < after_.channels; ++c) {
        const double squares = expected[after_.channels + c];
        if (!(std::abs(totals[c] - expected[c]) <= noise() * std::sqrt(squares * positions)) ||
            !(std::abs(totals[after_.channels + c] - squares) <= noise() * squares))
          return "the moments are wrong";
      }
    }
    count(counts, "prologue", can.prologue);
    count(counts, "moments", can.moments);
    return {};
  }

  std::string check_backward(cpu::Norm& norm, Counts& counts) {
    const Pass pass = Pass::both_gradients;
    Problem problem = problem_;
    problem.x_gradient = problem.x;
    problem.w_gradient = problem.w;
    const cpu::Fusible can = cpu::fusible(problem, pass, options_);
    if (!can.prologue && !can.correction) return {};
    std::vector<double> coefficients(cpu::kCoefficients * after_.channels);
    for (double& value : coefficients) value = random_.uniform();
    const cpu::DeferredCorrection deferred(after_, coefficients.data(), saved_y_.data(),
                                           {1, options_.isa});
    deferred.apply(gated_.data(), corrected_.data());
    const auto operands = [&](const GuardedTensor& x, const GuardedTensor& grad) -> Operands {
      return {{x.data(), w_.data(), grad.data()},
              {x_grad_.data(), w_grad_.data(), nullptr, layer_bias_grad_.data()}};
    };
    const cpu::NormGradients grads{x_grad_.data(), nullptr, address(weight_grad_),
                                   address(bias_grad_)};
    cpu::run(problem, pass, operands(activated_, corrected_), options_, 1);
    norm.backward(x_.data(), nullptr, {x_grad_.data()}, grads);
    const std::vector<double> apart = take_results(pass);
    std::vector<double> first;
    for (const int threads : thread_counts()) {
      cpu::Prologue prologue = norm.prologue();
      const cpu::Correction correction = deferred.in_tiles();
      if (!run_fused(
              {can.prologue ? &prologue : nullptr, nullptr, can.correction ? &correction : nullptr},
              problem, pass,
              operands(can.prologue ? x_ : activated_, can.correction ? gated_ : corrected_),
              options_, threads))
        return "a fused backward pass gave up";
      can.prologue ? norm.backward_after(prologue, x_.data(), grads)
                   : norm.backward(x_.data(), nullptr, {x_grad_.data()}, grads);
      const std::vector<double> fused = take_results(pass);
      if (!is_near(fused, apart)) return "fusing changes a gradient";
      if (threads == 1) first = fused;
      if (fused != first) return "the fused gradients depend on the threads";
    }
    count(counts, "gate", can.prologue);
    count(counts, "correction", can.correction);
    return {};
  }

  void count(Counts& counts, const std::string& part, bool fused) const {
    counts[std::string(name(family_)) + " " + part] += fused ? 1 : 0;
  }

  std::vector<double> moments_of_y() const {
    std::vector<double> sums(2 * after_.channels);
    for (const Index at : y_.offsets()) {
      sums[at % after_.channels] += y_.get(at);
      sums[after_.channels + at % after_.channels] += y_.get(at) * y_.get(at);
    }
    return sums;
  }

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
              .out_channels = depthwise ? 1 : random_.pick({5, 8, 16, 16, 32, 80})};
    const bool has_taps = depthwise || (channels_ < 200 && random_.one_in(4));
    const Index rank = random_.between(1, 3), longest = rank == 1 ? 2000 : rank == 2 ? 40 : 11;
    for (Index a = kAxes - rank; a < kAxes; ++a) {
      Axis& axis = p.axes[a];
      if (has_taps && (depthwise || a == kAxes - 1))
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
         pass == Pass::forward
             ? std::vector{&y_}
             : std::vector{&x_grad_, &w_grad_, &layer_bias_grad_, &weight_grad_, &bias_grad_}) {
      double largest = 1;
      for (const Index at : result->offsets())
        largest = std::max(largest, std::abs(result->get(at)));
      for (const Index at : result->offsets()) values.push_back(result->get(at) / largest);
      result->clear();
    }
    return values;
  }

  double noise() const { return problem_.dtype == DType::float64 ? 1e-12 : 2e-5; }
  bool is_near(const std::vector<double>& found, const std::vector<double>& expected) const {
    return std::ranges::equal(found, expected,
                              [&](double a, double b) { return std::abs(a - b) <= noise(); });
  }

  Random random_;
  const bool guard_end_;
  const Family family_ = random_.pick({Family::depthwise, Family::direct});
  const Index channels_ = random_.pick({7, 16, 20, 32, 48, 144, 1040});
  const Problem problem_ = draw_problem();
  const cpu::NormProblem norm_{
      .shape = {problem_.dtype, problem_.batch, channels_, volume(problem_.extents(&Axis::input)),
                true, random_.one_in(3)},
      .measures = !random_.one_in(4),
      .eps = 1e-3,
      .activation = {static_cast<ActivationKind>(random_.between(0, kActivationKinds - 1)), 0.25}};
  const cpu::ChannelShape after_{problem_.dtype, problem_.batch,
                                 problem_.groups * problem_.out_channels,
                                 volume(problem_.extents(&Axis::output)), true};
  cpu::Options options_{
      .algorithm = Algorithm::direct, .family = family_, .corrects = !random_.one_in(4)};
  const Shape of_x_ = shape_of_x(problem_), of_y_ = shape_of_y(problem_),
              of_w_ = shape_of_w(problem_), of_channels_ = shape_of_bias(channels_);
  GuardedTensor x_ = tensor(of_x_), activated_ = tensor(of_x_), x_grad_ = tensor(of_x_);
  GuardedTensor y_ = tensor(of_y_), saved_y_ = tensor(of_y_), gated_ = tensor(of_y_),
                corrected_ = tensor(of_y_);
  GuardedTensor layer_bias_ = tensor(shape_of_bias(after_.channels)),
                layer_bias_grad_ = tensor(shape_of_bias(after_.channels));
  GuardedTensor w_ = tensor(of_w_), w_grad_ = tensor(of_w_);
  GuardedTensor weight_ = tensor(of_channels_), weight_grad_ = tensor(of_channels_);
  GuardedTensor bias_ = tensor(of_channels_), bias_grad_ = tensor(of_channels_);
};

}  // namespace tileconv::test
