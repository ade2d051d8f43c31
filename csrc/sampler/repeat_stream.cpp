#include "sampler/repeat_stream.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "sampler/permutation.h"
#include "sampler/weights.h"

namespace tileconv::sampler {
namespace {

enum Purpose : std::uint8_t { kItemOrder, kOffset, kSlotOrder };

class RepeatEpoch final : public Segment {
 public:
  RepeatEpoch(std::span<const Index> whole_ends, std::vector<Index> rounded_up, Random random)
      : Segment(0, whole_ends.back() + std::ssize(rounded_up)),
        whole_ends_(whole_ends),
        rounded_up_(std::move(rounded_up)),
        slot_at_(end(), random) {}

  void read(Index first, Index step, std::span<Index> items) const override {
    for (Index done = 0; done < std::ssize(items); done += kBatch) {
      const auto batch = items.subspan(done, std::min(kBatch, std::ssize(items) - done));
      for (Index i = 0; i < std::ssize(batch); ++i) batch[i] = slot_at_(first + (done + i) * step);
      replace_slots_with_items(batch);
    }
  }

 private:
  static constexpr Index kBatch = 64;

  // The binary searches go in step and without branches, so that their cache misses overlap.
  void replace_slots_with_items(std::span<Index> slots) const {
    std::array<Index, kBatch> owners{};
    for (Index range = std::ssize(whole_ends_); range > 1; range -= range / 2) {
      for (Index i = 0; i < std::ssize(slots); ++i) {
        const bool later = whole_ends_[owners[i] + range / 2 - 1] <= slots[i];
        owners[i] += range / 2 * static_cast<Index>(later);
      }
    }
    const Index whole_total = whole_ends_.back();
    for (Index i = 0; i < std::ssize(slots); ++i) {
      slots[i] = slots[i] < whole_total ? owners[i] : rounded_up_[slots[i] - whole_total];
    }
  }

  std::span<const Index> whole_ends_;
  std::vector<Index> rounded_up_;
  Permutation slot_at_;
};

// Rounds whole + fraction as Python does: a tie goes to the even number.
Index round_sum(Index whole, double fraction) {
  const Index below = whole + static_cast<Index>(fraction);
  const double rest = fraction - std::floor(fraction);
  return below + (rest > 0.5 || (rest == 0.5 && below % 2 == 1) ? 1 : 0);
}

}  // namespace

RepeatStream::RepeatStream(std::span<const double> factors, Interrupt& interrupt)
    : factors_(factors.begin(), factors.end()) {
  check_weights(factors_, "repeat_factors", interrupt);
  whole_ends_.reserve(factors_.size());
  Index whole_total = 0;
  for (Index item = 0; item < std::ssize(factors_); ++item) {
    const double whole = std::floor(factors_[item]);
    if (whole >= static_cast<double>(kLargestEpochSize - whole_total)) {
      throw std::invalid_argument("repeat_factors must sum to under 2^53, but reach that at [" +
                                  std::to_string(item) + "]");
    }
    whole_total += static_cast<Index>(whole);
    whole_ends_.push_back(whole_total);
    if (factors_[item] > whole) candidates_.push_back({item, factors_[item] - whole});
    interrupt.tick();
  }
  const Index epoch_size = round_sum(whole_total, total_chance());
  if (epoch_size == 0) {
    throw std::invalid_argument("repeat_factors sum to " + std::to_string(total_chance()) +
                                ", which rounds to an empty epoch");
  }
  set_sizes(std::ssize(factors_), epoch_size);
  scale_chances(interrupt);
}

// Kahan's sum. A plain one drifts, and would round fifteen times 0.1 the other way.
double RepeatStream::total_chance() const {
  double total = 0;
  double lost = 0;
  for (const Candidate& candidate : candidates_) {
    const double term = candidate.chance + lost;
    const double sum = total + term;
    lost = term - (sum - total);
    total = sum;
  }
  return total;
}

// Makes the chances sum to the number of items to round up. None may pass 1, so the largest are
// held there one by one, until the scale that the others need is safe.
void RepeatStream::scale_chances(Interrupt& interrupt) {
  auto wanted = static_cast<double>(round_up_count());
  double total = total_chance();
  // The order is total, so that every library sorts alike.
  std::ranges::sort(candidates_, [&interrupt](const Candidate& a, const Candidate& b) {
    interrupt.tick();
    return std::pair(a.chance, a.item) < std::pair(b.chance, b.item);
  });
  auto certain = candidates_.end();
  while (wanted > 0 && (certain - 1)->chance * wanted >= total) {
    --certain;
    total -= std::exchange(certain->chance, 1.0);
    wanted -= 1;
  }
  const double scale = wanted > 0 ? wanted / total : 0;
  std::for_each(candidates_.begin(), certain, [scale](Candidate& c) { c.chance *= scale; });
}

std::unique_ptr<Segment> RepeatStream::prepare(Random random, Index epoch, Index /*position*/,
                                               Interrupt& interrupt) const {
  const Random of_epoch = random.split(epoch);
  // In a fixed order, factors of 0.5 would only ever give the even items or the odd ones.
  const Random swaps = of_epoch.split(kItemOrder);
  std::vector<Candidate> shuffled = candidates_;
  std::vector<Index> rounded_up;
  rounded_up.reserve(round_up_count());
  double credit = of_epoch.split(kOffset).fraction(0);
  for (Index seen = 0; std::ssize(rounded_up) < round_up_count(); ++seen) {
    const Index unseen = std::ssize(shuffled) - seen;
    std::swap(shuffled[seen], shuffled[seen + swaps.below(unseen, seen)]);
    const Candidate& candidate = shuffled[seen];
    credit += candidate.chance;
    // Rounding errors in the credit must not leave the epoch short.
    const bool all_needed = unseen == round_up_count() - std::ssize(rounded_up);
    if (credit >= 1 || all_needed) {
      rounded_up.push_back(candidate.item);
      credit -= 1;
    }
    interrupt.tick();
  }
  return std::make_unique<RepeatEpoch>(whole_ends_, std::move(rounded_up),
                                       of_epoch.split(kSlotOrder));
}

}  // namespace tileconv::sampler
