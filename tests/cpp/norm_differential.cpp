// The norms against plain loops in float64: seeded cases, on every instruction set of the host,
// with tensors that lie against guard pages. Any number of threads must give the same bits.
#include <cstdio>
#include <functional>
#include <memory>
#include <numbers>
#include <utility>

#include "cpu/kernels/isa.h"
#include "cpu/norm/activate.h"
#include "cpu/norm/layer_norm.h"
#include "cpu/norm/norm.h"
#include "fusion_case.h"
#include "guarded_tensor.h"
#include "random_problem.h"

namespace tileconv::test {
namespace {

using Values = std::vector<double>;
constexpr double kEps = 1e-3, kSlope = 0.25;

// The value and the derivative.
std::pair<double, double> activate(ActivationKind kind, double z) {
  const double logistic = 1 / (1 + std::exp(-z)), ramp = std::clamp(z + 3, 0.0, 6.0) / 6;
  const double root = std::sqrt(2 / std::numbers::pi);
  switch (kind) {
    case ActivationKind::none:
      return {z, 1};
    case ActivationKind::relu:
      return {std::max(z, 0.0), z > 0};
    case ActivationKind::relu6:
      return {std::clamp(z, 0.0, 6.0), z > 0 && z < 6};
    case ActivationKind::leaky_relu:
      return {z > 0 ? z : z * kSlope, z > 0 ? 1 : kSlope};
    case ActivationKind::silu:
      return {z * logistic, logistic * (1 + z * (1 - logistic))};
    case ActivationKind::gelu: {
      const double phi = std::erfc(-z / std::numbers::sqrt2) / 2;
      return {z * phi, phi + z * root / 2 * std::exp(-z * z / 2)};
    }
    case ActivationKind::gelu_tanh: {
      const double t = std::tanh(root * (z + 0.044715 * z * z * z));
      return {z * (1 + t) / 2, (1 + t + z * (1 - t * t) * root * (1 + 3 * 0.044715 * z * z)) / 2};
    }
    case ActivationKind::hardswish:
      return {z * ramp, ramp + (std::abs(z) < 3 ? z / 6 : 0)};
    case ActivationKind::sigmoid:
      return {logistic, logistic * (1 - logistic)};
    case ActivationKind::hardsigmoid:
      return {ramp, std::abs(z) < 3 ? 1.0F / 6 : 0};
  }
  std::abort();
}

enum class Kind : std::uint8_t { measured, running, layer, scaled };
enum Result : std::uint8_t { kY, kXGrad, kResidualGrad, kWeightGrad, kBiasGrad, kResults };

// A layer norm has samples as its rows, and channels as its columns.
class NormCase {
 public:
  explicit NormCase(Index seed) : random_(seed), guard_end_(seed % 2 == 0) {
    using enum Kind;
    kind_ = random_.pick({measured, measured, measured, running, layer, scaled});
    shape_.dtype = random_.pick(
        {DType::float32, DType::float32, DType::float64, DType::bfloat16, DType::float16});
    shape_.channels = random_.one_in(8) ? random_.pick({513, 1024, 1025}) : random_.between(1, 50);
    shape_.batch = random_.between(1, 4);
    const Index most = (random_.one_in(6) ? 60000 : 3000) / (shape_.channels * shape_.batch) + 4;
    shape_.positions = random_.between(4, most);
    shape_.channels_last = random_.one_in(2);
    shape_.per_sample = kind_ != running && random_.one_in(2);
    problem_.measures = kind_ == measured || kind_ == layer;
    problem_.activation = {static_cast<ActivationKind>(random_.between(0, kActivationKinds - 1)),
                           kSlope};
    if (kind_ == layer) {
      shape_.batch *= std::exchange(shape_.positions, 1);
      shape_.per_sample = true;
      problem_.group_channels = shape_.channels;
      problem_.activation = {};
    } else if (kind_ == measured) {
      problem_.group_channels = std::gcd(shape_.channels, random_.between(1, 12));
    }
    adds_ = kind_ != layer && problem_.activation.kind <= ActivationKind::relu && random_.one_in(2);
    const Index elements = shape_.batch * shape_.channels * shape_.positions;
    for (auto* tensor : {&x_, &residual_, &grad_}) *tensor = random_tensor(elements);
    // The gradient may come in two terms, of which the second may have no positions.
    has_second_ = (kind_ == measured || kind_ == running) && random_.one_in(3);
    second_is_small_ =
        has_second_ && shape_.channels_last && shape_.channels > 1 && random_.one_in(2);
    second_ = random_tensor(second_is_small_ ? shape_.batch * shape_.channels : elements);
    if (kind_ == measured && shape_.channels_last && shape_.channels > 1 && random_.one_in(2))
      addend_stride_ = shape_.channels + random_.pick({0, 5});
    addend_ =
        random_tensor((shape_.batch * shape_.positions - 1) * addend_stride_ + shape_.channels);
    for (auto* tensor : {&weight_, &bias_}) *tensor = random_tensor(shape_.channels);
    for (int i = 0; i < kResults; ++i)
      results_[i] = random_tensor(i < kWeightGrad ? elements : shape_.channels);
    statistics_.resize(2 * problem_.groups());
    for (double& value : statistics_) value = 1.5 + random_.uniform();
    compute_expected();
  }

  // What is wrong, if anything.
  std::string check(const std::string& isa) {
    run({1, isa});
    std::vector<char> bits[kResults];
    for (int i = 0; i < kResults; ++i) {
      bits[i] = results_[i]->snapshot();
      if ((i != kResidualGrad || adds_) && !is_near(static_cast<Result>(i)))
        return "result " + std::to_string(i) + " is wrong";
    }
    run({static_cast<int>(random_.pick({2, 3, 16})), isa});
    for (int i = 0; i < kResults; ++i) {
      if (bits[i] != results_[i]->snapshot()) return "the bits depend on the threads";
    }
    return {};
  }

 private:
  using Tensor = std::unique_ptr<GuardedTensor>;

  Tensor random_tensor(Index count) {
    auto tensor = std::make_unique<GuardedTensor>(shape_.dtype, shape_of_bias(count), guard_end_);
    for (Index i = 0; i < count; ++i) tensor->set(i, 3 * random_.uniform());
    return tensor;
  }

  void for_each_element(
      const std::function<void(Index at, Index channel, Index group)>& visit) const {
    for_each_index({shape_.batch, shape_.channels, shape_.positions}, [&](const Extents& index) {
      const auto [n, c, p] = index;
      visit(shape_.offset(n, c, p), c,
            ((shape_.per_sample ? n * shape_.channels : 0) + c) / problem_.group_channels);
    });
  }

  void compute_expected() {
    const Index groups = problem_.groups();
    const double share = 1 / static_cast<double>(problem_.values_of_group());
    Values mean(groups), variance(groups), sums(groups), products(groups);
    for_each_element([&](Index at, Index, Index g) { mean[g] += x_->get(at) * share; });
    for_each_element([&](Index at, Index, Index g) {
      variance[g] += std::pow(x_->get(at) - mean[g], 2) * share;
    });
    for (Index g = 0; g < groups && !problem_.measures; ++g) {
      mean[g] = kind_ == Kind::scaled ? 0 : statistics_[g];
      variance[g] = kind_ == Kind::scaled ? 1 - kEps : statistics_[groups + g];
    }
    const auto inverse = [&](Index g) { return 1 / std::sqrt(variance[g] + kEps); };
    for (int i = 0; i < kResults; ++i) expected_[i].assign(results_[i]->span(), 0);
    for_each_element([&](Index at, Index c, Index g) {
      const double normal = (x_->get(at) - mean[g]) * inverse(g);
      const double z = normal * weight_->get(c) + bias_->get(c) + (adds_ ? residual_->get(at) : 0);
      // At a kink, rounding decides the derivative.
      const Index sample = at / (shape_.channels * shape_.positions);
      const double second =
          has_second_ ? second_->get(second_is_small_ ? sample * shape_.channels + c : at) : 0;
      if (std::abs(z - 3 * std::round(z / 3)) < 1e-3) grad_->set(at, -second);
      const auto [value, derivative] = activate(problem_.activation.kind, z);
      const double gated = (grad_->get(at) + second) * derivative;
      expected_[kY][at] = value;
      expected_[kResidualGrad][at] = gated;
      expected_[kWeightGrad][c] += gated * normal;
      expected_[kBiasGrad][c] += gated;
      if (!problem_.measures) return;
      sums[g] += gated * weight_->get(c) * share;
      products[g] += gated * weight_->get(c) * normal * share;
    });
    for_each_element([&](Index at, Index c, Index g) {
      const double normal = (x_->get(at) - mean[g]) * inverse(g);
      expected_[kXGrad][at] = inverse(g) * (expected_[kResidualGrad][at] * weight_->get(c) -
                                            sums[g] - normal * products[g]);
      if (addend_stride_ > 0)
        expected_[kXGrad][at] += addend_->get(at / shape_.channels * addend_stride_ + c);
      largest_inverse_ = std::max(largest_inverse_, inverse(g));
    });
  }

  void run(const cpu::Execution& execution) {
    for (const Tensor& result : results_) result->clear();
    const auto address = [&](const Tensor& tensor) {
      return cpu::Address(tensor->data(), shape_.dtype);
    };
    const void *x = x_->data(), *grad = grad_->data(),
               *residual = adds_ ? residual_->data() : nullptr;
    void *y = results_[kY]->data(), *x_grad = results_[kXGrad]->data();
    void* residual_grad = adds_ ? results_[kResidualGrad]->data() : nullptr;
    const cpu::Address weight_grad = address(results_[kWeightGrad]),
                       bias_grad = address(results_[kBiasGrad]);
    if (kind_ == Kind::layer) {
      const GuardedTensor statistics(cpu::kernels_for("", shape_.dtype).dtype,
                                     shape_of_bias(shape_.batch * cpu::kLayerStatistics),
                                     guard_end_);
      const cpu::LayerNorm norm{shape_.dtype,   shape_.batch, shape_.channels,  address(weight_),
                                address(bias_), kEps,         statistics.data()};
      norm.forward(x, y, execution);
      norm.backward(x, grad, x_grad, weight_grad, bias_grad, execution);
    } else if (kind_ == Kind::scaled) {
      const cpu::Activate scaled(shape_, problem_.activation, {address(weight_), false, true},
                                 {address(bias_), false, true}, execution);
      scaled.forward(x, residual, y);
      scaled.backward(x, adds_ ? y : nullptr, grad,
                      {x_grad, residual_grad, weight_grad, bias_grad});
    } else {
      if (problem_.measures) measure_statistics(problem_, x, statistics_.data(), execution);
      cpu::Norm norm(problem_, statistics_.data(), address(weight_), address(bias_), execution);
      norm.forward(x, residual, y);
      norm.backward(x, adds_ ? y : nullptr,
                    {grad, has_second_ ? second_->data() : nullptr, second_is_small_},
                    {x_grad,
                     residual_grad,
                     weight_grad,
                     bias_grad,
                     nullptr,
                     {addend_stride_ > 0 ? addend_->data() : nullptr, addend_stride_}});
    }
  }

  bool is_near(Result which) const {
    const double terms =
        which < kWeightGrad ? 1 : static_cast<double>(shape_.batch * shape_.positions);
    const double noise = (shape_.dtype == DType::float64 ? 1e-12 : 2e-5) * std::sqrt(terms) *
                         largest_inverse_ * (has_second_ && which != kY ? 2 : 1);
    for (Index i = 0; i < std::ssize(expected_[which]); ++i) {
      const double expected = expected_[which][i], found = results_[which]->get(i);
      // Terms that are the same at all positions don't cancel, so their sum's errors grow with it.
      const double drift = second_is_small_
                               ? 32 * last_place(cpu::kernels_for("", shape_.dtype).dtype, expected)
                               : 0;
      if (std::abs(found - expected) <= noise + drift + last_place(shape_.dtype, expected) / 2)
        continue;
      std::printf("element %lld is %.9g, not %.9g\n", static_cast<long long>(i), found, expected);
      return false;
    }
    return true;
  }

  Random random_;
  const bool guard_end_;
  Kind kind_;
  cpu::NormProblem problem_{.eps = kEps};
  cpu::ChannelShape& shape_ = problem_.shape;
  bool adds_, has_second_, second_is_small_;
  Index addend_stride_ = 0;  // Without one.
  Tensor x_, residual_, grad_, second_, addend_, weight_, bias_, results_[kResults];
  Values statistics_, expected_[kResults];
  double largest_inverse_ = 1;
};

int run_cases(Index cases, Index first_seed) {
  constexpr Index kCasesOfFusion = 5;  // One in so many, since convolutions take longer.
  FusionCase::Counts fused;
  for (Index seed = first_seed; seed < first_seed + cases; ++seed) {
    NormCase one(seed);
    for (const std::string& isa : cpu::available_isas()) {
      std::string fault = one.check(isa);
      if (fault.empty() && seed % kCasesOfFusion == 0) fault = FusionCase(seed).check(isa, fused);
      if (fault.empty()) continue;
      std::printf("seed %lld on %s: %s\n", static_cast<long long>(seed), isa.c_str(),
                  fault.c_str());
      return 1;
    }
  }
  std::printf("%lld cases of norms are right\n", static_cast<long long>(cases));
  // Each part of each family, unless the cases are too few to expect that.
  const Index wanted = cases >= 200 ? 8 : 1;
  Index reached = 0;
  for (const auto& [part, count] : fused) {
    std::printf("  %s: %lld\n", part.c_str(), static_cast<long long>(count));
    reached += count > 0 ? 1 : 0;
  }
  return reached >= wanted ? 0 : 1;
}

}  // namespace
}  // namespace tileconv::test

int main(int argc, char** argv) {
  if (argc < 2) {
    std::puts("usage: norm_differential CASES [FIRST_SEED]");
    return 2;
  }
  return tileconv::test::run_cases(std::stoll(argv[1]), argc > 2 ? std::stoll(argv[2]) : 0);
}
