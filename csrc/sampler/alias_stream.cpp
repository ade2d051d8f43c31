#include "sampler/alias_stream.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <stdexcept>
#include <string>

#include "sampler/weights.h"

namespace tileconv::sampler {
namespace {

// Loops go in batches that stay in the first-level cache.
constexpr Index kBatch = 256;

// How a bucket's word is divided. All buckets together hold a mass of at most 2^62.
class BucketFormat {
 public:
  explicit BucketFormat(Index item_count)
      : alias_width_(static_cast<int>(std::bit_width(static_cast<Bits>(item_count - 1)))) {}

  Index capacity() const { return Index{1} << (kMassWidth - alias_width_); }
  Bits pack(Index kept, Index alias) const {
    return static_cast<Bits>(kept) << alias_width_ | static_cast<Bits>(alias);
  }
  Index alias(Bits bucket) const {
    return static_cast<Index>(bucket & ((Bits{1} << alias_width_) - 1));
  }
  // Whether a uniform 64-bit `coin` falls in the part that the bucket's own item keeps.
  bool keeps(Bits bucket, Bits coin) const {
    return coin >> (64 - kMassWidth + alias_width_) < bucket >> alias_width_;
  }

 private:
  static constexpr int kMassWidth = 62;
  int alias_width_;
};

// Each weight as a whole number, scaled so that together they fill the buckets.
class Masses {
 public:
  Masses(std::span<const double> weights, double largest, Index capacity, Interrupt& interrupt)
      : weights_(weights), largest_(largest) {
    // Dividing by the largest keeps the sum finite, and summing in batches keeps it accurate.
    double total = 0;
    for (Index begin = 0; begin < size(); begin += kBatch) {
      double batch = 0;
      for (const double weight : weights.subspan(begin, std::min(kBatch, size() - begin))) {
        batch += weight / largest;
      }
      total += batch;
      interrupt.tick(kBatch);
    }
    scale_ = static_cast<double>(size() * capacity) / total;
  }

  Index size() const { return std::ssize(weights_); }
  Index operator[](Index item) const {
    return static_cast<Index>(weights_[item] / largest_ * scale_);
  }

 private:
  std::span<const double> weights_;
  double largest_;
  double scale_ = 0;
};

struct Item {
  Index index;
  Index mass;
};

// The items that fill a bucket (heavy) or those that don't, in order. It sorts a batch at a time
// without a branch, which would be mispredicted for every other item.
class ItemQueue {
 public:
  ItemQueue(const Masses& masses, Index capacity, bool heavy, Interrupt& interrupt)
      : masses_(masses), capacity_(capacity), heavy_(heavy), interrupt_(interrupt) {}

  // Null after the last. The item is valid until the next call.
  const Item* pop() {
    while (next_ == count_) {
      if (scanned_ == masses_.size()) return nullptr;
      scan_batch();
    }
    return &batch_[next_++];
  }

 private:
  void scan_batch() {
    const Masses masses = masses_;
    const Index end = std::min(scanned_ + kBatch, masses.size());
    Index count = 0;
    for (Index index = scanned_; index < end; ++index) {
      const Index mass = masses[index];
      batch_[count] = {index, mass};
      count += static_cast<Index>((mass >= capacity_) == heavy_);
    }
    scanned_ = end;
    next_ = 0;
    count_ = count;
    interrupt_.tick(kBatch);
  }

  const Masses& masses_;
  Index capacity_;
  bool heavy_;
  Interrupt& interrupt_;
  std::array<Item, kBatch> batch_{};
  Index scanned_ = 0;
  Index next_ = 0;
  Index count_ = 0;
};

// One sweep, with no work lists. The current heavy item tops up the buckets of light items until it
// is light itself, and then the next heavy item tops up its bucket and takes over.
void fill_buckets(std::span<const double> weights, Index heaviest, Bits* buckets,
                  Interrupt& interrupt) {
  const BucketFormat format(std::ssize(weights));
  const Index capacity = format.capacity();
  const Masses masses(weights, weights[heaviest], capacity, interrupt);
  ItemQueue lights(masses, capacity, false, interrupt);
  ItemQueue heavies(masses, capacity, true, interrupt);

  Index deficit = 0;
  for (const Item* heavy = heavies.pop(); heavy != nullptr;) {
    const Index donor = heavy->index;
    Index left = heavy->mass - deficit;
    while (left >= capacity) {
      const Item* light = lights.pop();
      if (light == nullptr) break;
      buckets[light->index] = format.pack(light->mass, donor);
      left -= capacity - light->mass;
    }
    heavy = heavies.pop();
    left = std::min(left, capacity);
    buckets[donor] = format.pack(left, heavy != nullptr ? heavy->index : heaviest);
    deficit = capacity - left;
  }
  // Rounding can leave gaps. They go to the heaviest item, so never to one of weight zero.
  while (const Item* light = lights.pop()) {
    buckets[light->index] = format.pack(light->mass, heaviest);
  }
}

// Draws hit the table at random, so small pages would cost a TLB miss for each.
Bits* allocate_buckets(Index count) {
  constexpr Index kHugePage = Index{1} << 21;
  const Index bytes = count * Index{sizeof(Bits)};
  const Index alignment = bytes >= kHugePage ? kHugePage : Index{alignof(std::max_align_t)};
  void* memory = std::aligned_alloc(alignment, round_up(bytes, alignment));
  if (memory == nullptr) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, round_up(bytes, kHugePage), MADV_HUGEPAGE);
#endif
  return static_cast<Bits*>(memory);
}

class AliasEpoch final : public Segment {
 public:
  AliasEpoch(std::span<const Bits> buckets, Index size, Random random)
      : Segment(0, size), buckets_(buckets), random_(random) {}

  void read(Index first, Index step, std::span<Index> items) const override {
    for (Index done = 0; done < std::ssize(items); done += kBatch) {
      const Index length = std::min(kBatch, std::ssize(items) - done);
      read_batch(first + done * step, step, items.subspan(done, length));
    }
  }

 private:
  // All the buckets are asked for before one is used, so that their cache misses overlap.
  void read_batch(Index first, Index step, std::span<Index> items) const {
    const std::span<const Bits> buckets = buckets_;
    const Random random = random_;
    const BucketFormat format(std::ssize(buckets));
    std::array<Bits, kBatch> coins;
    for (Index i = 0; i < std::ssize(items); ++i) {
      // The product's high half picks the bucket, and its low half is still uniform.
      const WideBits product = WideBits{random.bits(first + i * step)} * buckets.size();
      items[i] = static_cast<Index>(product >> 64);
      coins[i] = static_cast<Bits>(product);
      // Into the outer caches, which can have more misses in flight than the first level.
      __builtin_prefetch(&buckets[items[i]], 0, 1);
    }
    for (Index i = 0; i < std::ssize(items); ++i) {
      const Bits bucket = buckets[items[i]];
      const Index alias = format.alias(bucket);
      // Arithmetic, since a branch on a coin can't be predicted.
      items[i] = alias + (items[i] - alias) * static_cast<Index>(format.keeps(bucket, coins[i]));
    }
  }

  std::span<const Bits> buckets_;
  Random random_;
};

}  // namespace

AliasStream::AliasStream(std::span<const double> weights, Index epoch_size, Interrupt& interrupt) {
  const WeightFacts facts = check_weights(weights, "weights", interrupt);
  set_sizes(std::ssize(weights), epoch_size);
  buckets_.reset(allocate_buckets(item_count()));
  fill_buckets(weights, facts.heaviest, buckets_.get(), interrupt);
}

AliasStream::AliasStream(std::span<const Bits> buckets, Index epoch_size, Interrupt& interrupt) {
  if (buckets.empty()) throw std::invalid_argument("buckets is empty");
  set_sizes(std::ssize(buckets), epoch_size);
  buckets_.reset(allocate_buckets(item_count()));
  const BucketFormat format(item_count());
  for (Index item = 0; item < item_count(); ++item) {
    if (format.alias(buckets[item]) >= item_count()) {
      throw std::invalid_argument("buckets[" + std::to_string(item) + "] names no item");
    }
    buckets_.get()[item] = buckets[item];
    interrupt.tick();
  }
}

std::unique_ptr<Segment> AliasStream::prepare(Random random, Index epoch, Index /*position*/,
                                              Interrupt& /*interrupt*/) const {
  return std::make_unique<AliasEpoch>(buckets(), epoch_size(), random.split(epoch));
}

}  // namespace tileconv::sampler
