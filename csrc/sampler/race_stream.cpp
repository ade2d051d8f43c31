#include "sampler/race_stream.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>
#include <string>
#include <utility>

#include "sampler/weights.h"

namespace tileconv::sampler {
namespace {

// std::log differs in the last bit between C libraries, which could swap two items on one rank of
// a job. This uses only operations that IEEE 754 fixes: log m = 2 atanh((m - 1) / (m + 1)).
double portable_log(double x) {
  int exponent = 0;
  std::frexp(x * (std::numbers::sqrt2 / 2), &exponent);
  const double mantissa = std::ldexp(x, -exponent);  // From sqrt(1/2) to sqrt(2).
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int power = 19; power >= 1; power -= 2) series = series * (ratio * ratio) + 1.0 / power;
  return 2 * ratio * series + exponent * std::numbers::ln2;
}

// Orders like time / weight, but has the range for any two weights: 12 bits hold the exponent.
Bits arrival_key(double time, double weight) {
  constexpr int kExponentBias = 2048;
  int weight_exponent = 0;
  int exponent = 0;
  const double mantissa = std::frexp(time / std::frexp(weight, &weight_exponent), &exponent);
  return static_cast<Bits>(exponent - weight_exponent + kExponentBias) << 52 |
         static_cast<Bits>(mantissa * 0x1p52);
}

class ListedEpoch final : public Segment {
 public:
  explicit ListedEpoch(std::vector<Index> order)
      : Segment(0, std::ssize(order)), order_(std::move(order)) {}

  void read(Index first, Index step, std::span<Index> items) const override {
    for (Index i = 0; i < std::ssize(items); ++i) items[i] = order_[first + i * step];
  }

 private:
  std::vector<Index> order_;
};

}  // namespace

RaceStream::RaceStream(std::span<const double> weights, Index epoch_size, Interrupt& interrupt)
    : weights_(weights.begin(), weights.end()),
      positive_count_(check_weights(weights_, "weights", interrupt).positive_count) {
  set_sizes(std::ssize(weights), epoch_size);
  if (epoch_size > positive_count_) {
    throw std::invalid_argument(
        "num_samples is " + std::to_string(epoch_size) + ", but only " +
        std::to_string(positive_count_) +
        " can be drawn without replacement: that many weights are positive");
  }
}

std::unique_ptr<Segment> RaceStream::prepare(Random random, Index epoch, Index /*position*/,
                                             Interrupt& interrupt) const {
  using Arrival = std::pair<Bits, Index>;  // The item breaks ties, so every sort agrees.
  const Random times = random.split(epoch);
  std::vector<Arrival> arrivals;
  arrivals.reserve(positive_count_);
  for (Index item = 0; item < item_count(); ++item) {
    if (weights_[item] > 0) {
      arrivals.emplace_back(arrival_key(-portable_log(times.fraction(item)), weights_[item]), item);
    }
    interrupt.tick();
  }

  const auto earlier = [&interrupt](const Arrival& a, const Arrival& b) {
    interrupt.tick();
    return a < b;
  };
  const auto cut = arrivals.begin() + epoch_size();
  std::nth_element(arrivals.begin(), cut, arrivals.end(), earlier);
  std::sort(arrivals.begin(), cut, earlier);

  std::vector<Index> order(epoch_size());
  std::transform(arrivals.begin(), cut, order.begin(), [](const Arrival& a) { return a.second; });
  return std::make_unique<ListedEpoch>(std::move(order));
}

}  // namespace tileconv::sampler
