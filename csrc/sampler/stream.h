// A stream gives the item at each position of each epoch, as a pure function of
// (seed, epoch, position). It knows nothing of ranks: a rank is a first position and a step.
//
// Each kind of stream prepares segments, which are runs of positions that can then be read in any
// order. The latest is kept, so an epoch read in small pieces costs no more than one read at once.
#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "sampler/interrupt.h"
#include "sampler/random.h"

namespace tileconv::sampler {

// Up to here, a double counts exactly.
constexpr Index kLargestEpochSize = Index{1} << 53;

class Segment {
 public:
  Segment(Index begin, Index end) : begin_(begin), end_(end) {}
  virtual ~Segment() = default;

  Index end() const { return end_; }
  bool holds(Index position) const { return begin_ <= position && position < end_; }

  // items[i] becomes the item at position first + i * step, which the segment must hold.
  virtual void read(Index first, Index step, std::span<Index> items) const = 0;

 private:
  Index begin_;
  Index end_;
};

// The positions first, first + step, ... of an epoch.
struct Positions {
  Bits seed = 0;
  Index epoch = 0;
  Index first = 0;
  Index step = 1;
  // Past the epoch's end come the next epochs if this is set, and else the same epoch again.
  bool endless = false;
};

class Stream {
 public:
  virtual ~Stream() = default;

  Index item_count() const { return item_count_; }
  Index epoch_size() const { return epoch_size_; }

  // Fills `items`. Several threads may call it at once.
  void draw(const Positions& positions, std::span<Index> items, Interrupt& interrupt) const;

 protected:
  // For the constructors, some of which work the sizes out.
  void set_sizes(Index item_count, Index epoch_size);

 private:
  struct Prepared {
    Bits seed = 0;
    Index epoch = 0;
    std::shared_ptr<const Segment> segment;
  };

  // A segment that holds `position`. It may refer to this stream.
  virtual std::unique_ptr<Segment> prepare(Random random, Index epoch, Index position,
                                           Interrupt& interrupt) const = 0;

  std::shared_ptr<const Segment> segment_at(Bits seed, Index epoch, Index position,
                                            Interrupt& interrupt) const;

  Index item_count_ = 0;
  Index epoch_size_ = 0;
  mutable std::mutex latest_mutex_;  // Never held during work, so that a fork finds it free.
  mutable Prepared latest_;
};

}  // namespace tileconv::sampler
