#include "cpu/norm/norm.h"

#include <algorithm>
#include <cmath>

#include "cpu/norm/values.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// Squares are summed around a center, and lose more digits the farther that lies from the mean.
// This is the most that its squared distance may be, in variances.
constexpr double kFarthestCenter = 25;

double real(Index count) { return static_cast<double>(count); }

// For each entry, the median of three of its values. That is near the mean of most channels, and is
// the very value of a constant one.
std::vector<double> guess_centers(const ChannelShape& shape, const void* x) {
  const Index count = shape.values_of_entry(), step = shape.offset(0, 1, 0);
  std::vector<double> centers;
  centers.reserve(shape.entries());
  for (Index set = 0; set < shape.sets(); ++set) {
    const auto values_at = [&](double share) {
      const auto value = static_cast<Index>(share * real(count));
      const Index first = shape.offset(set + value / shape.positions, 0, value % shape.positions);
      return read_values(Address(x, shape.dtype) + first, shape.channels, 0, step);
    };
    // No simple fractions, which would fall on the edges of images.
    const auto a = values_at(0.1459), b = values_at(0.5279), c = values_at(0.9098);
    for (Index i = 0; i < shape.channels; ++i) {
      centers.push_back(std::max(std::min(a[i], b[i]), std::min(std::max(a[i], b[i]), c[i])));
    }
  }
  return centers;
}

// False if a center was too far from its mean. Each center becomes its entry's mean.
bool use_moments(const ChannelSums& moments, std::vector<double>& centers,
                 const NormProblem& problem, double* statistics) {
  const auto& [sums, squares] = moments;
  const Index size = problem.group_channels, groups = problem.groups();
  const double of_entry = 1 / real(problem.shape.values_of_entry()), of_group = 1 / real(size);
  bool near = true;
  for (Index group = 0; group < groups; ++group) {
    const Index first = group * size;
    double spread = 0, distance = 0, above_first = 0;
    for (Index i = first; i < first + size; ++i) {
      const double rest = sums[i] * of_entry;
      centers[i] += rest;
      spread += squares[i] * of_entry - rest * rest;
      distance += rest * rest;
      above_first += centers[i] - centers[first];
    }
    const double mean = size == 1 ? centers[first] : centers[first] + above_first * of_group;
    for (Index i = first; i < first + size; ++i)
      spread += (centers[i] - mean) * (centers[i] - mean);
    statistics[group] = mean;
    statistics[groups + group] = std::max(spread, 0.0) * of_group;
    if (distance > kFarthestCenter * spread) near = false;
  }
  return near;
}

}  // namespace

void measure_statistics(const NormProblem& problem, const void* x, double* statistics,
                        const Execution& execution, const double* moments) {
  if (moments != nullptr) {
    const Index entries = problem.shape.entries();
    const double *const squares = moments + entries, *const end = squares + entries;
    std::vector<double> zeros(entries);
    // A square may overflow around zero, and not around the mean.
    if (std::all_of(squares, end, [](double sum) { return std::isfinite(sum); }) &&
        use_moments({{moments, squares}, {squares, end}}, zeros, problem, statistics)) {
      return;
    }
  }
  ChannelPasses passes(problem.shape, execution);
  std::vector<double> centers = guess_centers(problem.shape, x);
  const auto measure = [&] {
    for (double& center : centers) center = passes.rounded(center);
    passes.set(kCenter, centers);
    return use_moments(passes.moments(x), centers, problem, statistics);
  };
  if (measure()) return;
  note("norm measured again");
  measure();
}

void read_running_statistics(const NormProblem& problem, Address mean, Address variance,
                             double* statistics) {
  const Index channels = problem.shape.channels;
  std::ranges::copy(read_values(mean, channels), statistics);
  std::ranges::copy(read_values(variance, channels), statistics + channels);
}

void update_running_statistics(const NormProblem& problem, const double* statistics,
                               double momentum, Address mean, Address variance) {
  const Index channels = problem.shape.channels, sets = problem.shape.sets();
  const auto update = [&](Address running, const double* measured, double factor) {
    std::vector<double> values = read_values(running, channels);
    for (double& value : values) value *= 1 - momentum;
    const double share = momentum * factor / real(sets);
    for (Index set = 0; set < sets; ++set) {
      for (Index c = 0; c < channels; ++c) values[c] += share * measured[set * channels + c];
    }
    write_values(values, running);
  };
  const double count = real(problem.values_of_group());
  update(mean, statistics, 1);
  update(variance, statistics + problem.groups(), count / (count - 1));
}

Norm::Norm(const NormProblem& problem, const double* statistics, Address weight, Address bias,
           const Execution& execution)
    : problem_(problem),
      passes_(problem.shape, execution),
      weight_(read_values(weight, problem.shape.channels, 1)),
      mean_rest_(problem.shape.entries()),
      inverse_(problem.shape.entries()) {
  const Index channels = problem.shape.channels, entries = problem.shape.entries();
  std::vector<double> centers(entries), scales(entries), shifts(entries);
  for (Index group = 0, groups = problem.groups(), i = 0; group < groups; ++group) {
    const double inverse = 1 / std::sqrt(statistics[groups + group] + problem.eps);
    for (const Index end = i + problem.group_channels; i < end; ++i) {
      centers[i] = passes_.rounded(statistics[group]);
      mean_rest_[i] = std::isinf(centers[i]) ? 0 : statistics[group] - centers[i];
      inverse_[i] = inverse;
    }
  }
  const std::vector<double> biases = read_values(bias, channels);
  for (Index first = 0; first < entries; first += channels) {
    for (Index c = 0, i = first; c < channels; ++c, ++i) {
      scales[i] = weight_[c] * inverse_[i];
      shifts[i] = mean_rest_[i] == 0 ? biases[c] : biases[c] - mean_rest_[i] * scales[i];
    }
  }
  passes_.set(kCenter, centers);
  passes_.set(kScale, scales);
  passes_.set(kShift, shifts);
}

void Norm::forward(const void* x, const void* residual, void* result) const {
  passes_.apply(problem_.activation, {x, residual, result});
}

void Norm::backward(const void* x, const void* result, const Upstream& upstream,
                    const NormGradients& grads) {
  const Activation activation = problem_.activation;
  const auto [grad, second, is_small] = upstream;
  if (grads.correction != nullptr) {
    use_sums(passes_.gate(activation, {x, second, result, grad, grads.residual}, true, is_small),
             grads);
    return;
  }
  const bool corrects = problem_.measures && grads.x != nullptr;
  // A 16-bit tensor would round the gated gradient on its way to the second pass.
  const bool keeps_gated =
      corrects && element_bytes(problem_.shape.dtype) > 2 &&
      (grads.residual != nullptr || kActivationFacts[static_cast<int>(activation.kind)].is_slow);
  void* const gated = keeps_gated && grads.residual == nullptr ? grads.x : grads.residual;
  const bool sums_wanted = corrects || grads.weight || grads.bias;
  ChannelSums sums =
      passes_.gate(activation, {x, second, result, grad, gated, corrects ? nullptr : grads.x},
                   sums_wanted, is_small);
  if (!sums_wanted || !use_sums(std::move(sums), grads)) return;
  if (keeps_gated)
    return passes_.correct({}, {x, nullptr, nullptr, gated, nullptr, grads.x, grads.addend});
  passes_.correct(activation, {x, second, result, grad, nullptr, grads.x, grads.addend}, is_small);
}

Prologue Norm::prologue() const {
  return {passes_.kernels_of(problem_.activation), problem_.activation.slope,
          passes_.coefficients(), !problem_.measures};
}

void Norm::backward_after(const Prologue& prologue, const void* x, const NormGradients& grads) {
  if (use_sums(prologue.sums(), grads))
    passes_.correct({}, {x, nullptr, nullptr, grads.x, nullptr, grads.x, grads.addend});
}

bool Norm::use_sums(ChannelSums sums, const NormGradients& grads) {
  // The products become those with the normalized x.
  for (std::size_t i = 0; i < inverse_.size(); ++i) {
    sums.products[i] = (sums.products[i] - mean_rest_[i] * sums.sums[i]) * inverse_[i];
  }
  write_values(sum_of_rows(sums.products, problem_.shape.channels), grads.weight);
  write_values(sum_of_rows(sums.sums, problem_.shape.channels), grads.bias);
  if (!problem_.measures || grads.x == nullptr) return false;
  set_correction(sums);
  if (grads.correction == nullptr) return true;
  double* to = grads.correction;
  for (const Address from : passes_.coefficients().first)
    to = std::ranges::copy(read_values(from, problem_.shape.channels), to).out;
  return false;
}

// x_grad = inverse * (h - mean(h) - normalized * mean(h * normalized)), where h = weight * gated.
void Norm::set_correction(const ChannelSums& normalized) {
  const Index channels = problem_.shape.channels, entries = problem_.shape.entries();
  const Index size = problem_.group_channels;
  const double share = 1 / real(problem_.values_of_group());
  std::vector<double> tilts(entries), offsets(entries);
  for (Index set = 0; set < entries; set += channels) {
    for (Index first = set; first < set + channels; first += size) {
      double sum = 0, product = 0;
      for (Index i = first; i < first + size; ++i) {
        sum += weight_[i - set] * normalized.sums[i];
        product += weight_[i - set] * normalized.products[i];
      }
      const double inverse = inverse_[first], tilt = -product * share * inverse * inverse;
      std::fill_n(&tilts[first], size, tilt);
      std::fill_n(&offsets[first], size, -sum * share * inverse - tilt * mean_rest_[first]);
    }
  }
  passes_.set(kTilt, tilts);
  passes_.set(kOffset, offsets);
}

DeferredCorrection::DeferredCorrection(const ChannelShape& shape, const double* coefficients,
                                       const void* x, const Execution& execution)
    : passes_(shape, execution), x_(x) {
  for (int i = 0; i < kCoefficients; ++i, coefficients += shape.channels)
    passes_.set(static_cast<Coefficient>(i), {coefficients, coefficients + shape.channels});
}

}  // namespace tileconv::cpu
