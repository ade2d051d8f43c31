#include "sampler/class_stream.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "sampler/permutation.h"
#include "sampler/weights.h"

namespace tileconv::sampler {
namespace {

enum Purpose : std::uint8_t { kWalks, kRounding, kBlocks };

constexpr Bits kUnit = Bits{1} << 32;  // One position, in the fixed point of the edges.

// Finding a block costs time for each class, so a block must have many slots for each.
constexpr Index kBlockSlotsPerClass = 16;
constexpr Index kSmallestBlockLimit = Index{1} << 14;

// The sum of floor((start + i * step) / divisor) over i in [0, count), modulo 2^64. It counts the
// lattice points under a line, and swaps the axes as Euclid's algorithm does. All arguments must be
// at most 2^32, and `count` less.
Bits sum_of_floors(Bits count, Bits start, Bits step, Bits divisor) {
  if (count == 0) return 0;
  const Bits whole = count * (count - 1) / 2 * (step / divisor) + count * (start / divisor);
  const Bits top = step % divisor * count + start % divisor;
  return whole + sum_of_floors(top / divisor, top % divisor, divisor, step % divisor);
}

// Each epoch adds an offset under one position to all edges, and rounds them down. The offsets
// advance by the golden ratio, so the rounding evens out quickly and its sum has a closed form.
class EdgeRounding {
 public:
  EdgeRounding(Random random, Index epoch)
      : first_offset_(random.bits(0) % kUnit),
        periods_(epoch / kUnit),
        rest_(epoch % kUnit),
        offsets_wrapped_(sum_of_floors(rest_, first_offset_, kOffsetStep, kUnit)) {}

  Index in_this_epoch(WideBits edge) const {
    return static_cast<Index>((edge + (first_offset_ + rest_ * kOffsetStep) % kUnit) / kUnit);
  }

  WideBits sum_of_earlier_epochs(WideBits edge) const {
    const Bits start = static_cast<Bits>(edge % kUnit) + first_offset_;
    const Bits rounded_up = sum_of_floors(rest_, start % kUnit, kOffsetStep, kUnit) +
                            rest_ * (start / kUnit) - offsets_wrapped_;
    // The step is odd, so a period of kUnit epochs takes each offset once, and is exact.
    return edge * periods_ + edge / kUnit * rest_ + rounded_up;
  }

 private:
  static constexpr Bits kOffsetStep = kGoldenStep >> 32;
  static_assert(kOffsetStep % 2 == 1);

  Bits first_offset_;
  Bits periods_;
  Bits rest_;
  Bits offsets_wrapped_;
};

// A run of an epoch's positions, and what each class contributes to it.
struct Block {
  Index begin = 0;
  Index size = 0;
  Bits node = 1;  // Its number in the binary tree of halves, which names its random numbers.
  std::vector<Index> quotas;
  std::vector<WideBits> first_steps;  // Of each class's walk.
};

// Narrows the block to its half that holds `position`. A coin places the odd slot of a class.
void halve(Block& block, Index position, Random coins) {
  const auto in_first_half = [&](Index of_class) {
    return (block.quotas[of_class] + coins.below(2, of_class)) / 2;
  };
  const Index class_count = std::ssize(block.quotas);
  Index first_size = 0;
  for (Index c = 0; c < class_count; ++c) first_size += in_first_half(c);
  const bool second = position >= block.begin + first_size;
  for (Index c = 0; c < class_count; ++c) {
    const Index quota = in_first_half(c);
    block.first_steps[c] += second ? quota : 0;
    block.quotas[c] = second ? block.quotas[c] - quota : quota;
  }
  block.begin += second ? first_size : 0;
  block.size = second ? block.size - first_size : first_size;
  block.node = 2 * block.node + (second ? 1 : 0);
}

// It lists classes and not items, since one of many ranks reads only a few of its positions.
class ShuffledBlock final : public Segment {
 public:
  ShuffledBlock(const ClassStream& stream, Block block, Random walks, Random swaps,
                Interrupt& interrupt)
      : Segment(block.begin, block.begin + block.size),
        stream_(stream),
        block_(std::move(block)),
        walks_(walks) {
    slots_.reserve(block_.size);
    for (Index c = 0; c < std::ssize(block_.quotas); ++c) {
      slots_.insert(slots_.end(), block_.quotas[c], {c, 0});
    }
    std::vector<Index> turns(block_.quotas.size());
    for (Index i = 0; i < block_.size; ++i) {
      std::swap(slots_[i], slots_[i + swaps.below(block_.size - i, i)]);
      slots_[i].turn = turns[slots_[i].of_class]++;
      interrupt.tick();
    }
  }

  void read(Index first, Index step, std::span<Index> items) const override {
    for (Index i = 0; i < std::ssize(items); ++i) {
      const auto [of_class, turn] = slots_[first - block_.begin + i * step];
      items[i] = stream_.member(walks_, of_class, block_.first_steps[of_class] + turn);
    }
  }

 private:
  struct Slot {
    Index of_class;
    Index turn;  // How many slots of its class come before it in the block.
  };

  const ClassStream& stream_;
  Block block_;
  Random walks_;
  std::vector<Slot> slots_;
};

}  // namespace

ClassStream::ClassStream(std::span<const Index> classes, std::span<const double> shares,
                         Index epoch_size, Interrupt& interrupt)
    : shares_(shares.begin(), shares.end()) {
  const WeightFacts facts = check_weights(shares_, "shares", interrupt);
  set_sizes(std::ssize(classes), epoch_size);
  group_members(classes, interrupt);
  place_edges(shares_[facts.heaviest]);
}

void ClassStream::group_members(std::span<const Index> classes, Interrupt& interrupt) {
  const Index class_count = std::ssize(shares_);
  member_starts_.assign(class_count + 1, 0);
  for (Index item = 0; item < item_count(); ++item) {
    if (classes[item] < 0 || classes[item] >= class_count) {
      throw std::invalid_argument("classes[" + std::to_string(item) + "] is " +
                                  std::to_string(classes[item]) + ", but there are " +
                                  std::to_string(class_count) + " shares");
    }
    ++member_starts_[classes[item] + 1];
    interrupt.tick();
  }
  for (Index c = 0; c < class_count; ++c) {
    if (member_starts_[c + 1] == 0) {
      throw std::invalid_argument("class " + std::to_string(c) + " has no item");
    }
    member_starts_[c + 1] += member_starts_[c];
  }
  std::vector<Index> next = member_starts_;
  members_.resize(item_count());
  for (Index item = 0; item < item_count(); ++item) {
    members_[next[classes[item]]++] = item;
    interrupt.tick();
  }
}

void ClassStream::place_edges(double largest_share) {
  std::vector<double> sums = {0};
  for (const double share : shares_) sums.push_back(sums.back() + share / largest_share);
  for (const double sum : sums) {
    const double edge = sum / sums.back() * static_cast<double>(epoch_size());
    edges_.push_back(static_cast<WideBits>(std::round(edge * kUnit)));
  }
}

std::vector<Index> ClassStream::classes() const {
  std::vector<Index> classes(item_count());
  for (Index c = 0; c < std::ssize(shares_); ++c) {
    for (Index i = member_starts_[c]; i < member_starts_[c + 1]; ++i) classes[members_[i]] = c;
  }
  return classes;
}

Index ClassStream::member(Random walks, Index of_class, WideBits step) const {
  const Index count = member_starts_[of_class + 1] - member_starts_[of_class];
  const Permutation cycle(count, walks.split(of_class).split(static_cast<Bits>(step / count)));
  return members_[member_starts_[of_class] + cycle(static_cast<Index>(step % count))];
}

std::unique_ptr<Segment> ClassStream::prepare(Random random, Index epoch, Index position,
                                              Interrupt& interrupt) const {
  const Index class_count = std::ssize(shares_);
  const EdgeRounding rounding(random.split(kRounding), epoch);
  Block block{.size = epoch_size()};
  WideBits steps_of_earlier_classes = 0;
  for (Index c = 0; c < class_count; ++c) {
    const WideBits steps = rounding.sum_of_earlier_epochs(edges_[c + 1]);
    block.first_steps.push_back(steps - std::exchange(steps_of_earlier_classes, steps));
    block.quotas.push_back(rounding.in_this_epoch(edges_[c + 1]) -
                           rounding.in_this_epoch(edges_[c]));
    interrupt.tick();
  }

  const Random blocks = random.split(kBlocks).split(epoch);
  while (block.size > std::max(kSmallestBlockLimit, kBlockSlotsPerClass * class_count)) {
    halve(block, position, blocks.split(block.node));
    interrupt.tick(class_count);
  }
  const Random swaps = blocks.split(block.node);
  return std::make_unique<ShuffledBlock>(*this, std::move(block), random.split(kWalks), swaps,
                                         interrupt);
}

}  // namespace tileconv::sampler
