#include "sampler/stream.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>

namespace tileconv::sampler {
namespace {

// A segment reads this many items between two ticks.
constexpr Index kLongestRead = Index{1} << 16;

void require_at_least(const char* name, Index value, Index least) {
  if (value >= least) return;
  throw std::invalid_argument(std::string(name) + " must be at least " + std::to_string(least) +
                              ", but is " + std::to_string(value));
}

void check_positions(const Positions& positions, Index count, Index epoch_size) {
  require_at_least("epoch", positions.epoch, 0);
  require_at_least("first", positions.first, 0);
  require_at_least("step", positions.step, 1);
  constexpr __int128 kLargest = std::numeric_limits<Index>::max();
  const __int128 last = positions.first + __int128{positions.step} * std::max<Index>(count - 1, 0);
  if (last > kLargest || (positions.endless && positions.epoch + last / epoch_size > kLargest)) {
    throw std::overflow_error(std::to_string(count) + " draws from position " +
                              std::to_string(positions.first) + " of epoch " +
                              std::to_string(positions.epoch) + " in steps of " +
                              std::to_string(positions.step) + " pass 2^63");
  }
}

}  // namespace

void Stream::set_sizes(Index item_count, Index epoch_size) {
  if (epoch_size < 1 || epoch_size > kLargestEpochSize) {
    throw std::invalid_argument("num_samples must be from 1 to 2^53, but is " +
                                std::to_string(epoch_size));
  }
  item_count_ = item_count;
  epoch_size_ = epoch_size;
}

void Stream::draw(const Positions& positions, std::span<Index> items, Interrupt& interrupt) const {
  const Index count = std::ssize(items);
  check_positions(positions, count, epoch_size_);
  for (Index done = 0; done < count;) {
    const Index unwrapped = positions.first + done * positions.step;
    const Index epoch = positions.epoch + (positions.endless ? unwrapped / epoch_size_ : 0);
    const Index position = unwrapped % epoch_size_;
    const auto segment = segment_at(positions.seed, epoch, position, interrupt);
    const Index held = ceil_div(segment->end() - position, positions.step);
    const Index length = std::min({held, count - done, kLongestRead});
    segment->read(position, positions.step, items.subspan(done, length));
    done += length;
    interrupt.tick(length);
  }
}

std::shared_ptr<const Segment> Stream::segment_at(Bits seed, Index epoch, Index position,
                                                  Interrupt& interrupt) const {
  Prepared found;
  {
    const std::scoped_lock lock(latest_mutex_);
    if (latest_.segment && latest_.seed == seed && latest_.epoch == epoch &&
        latest_.segment->holds(position)) {
      return latest_.segment;
    }
    std::swap(found, latest_);
  }
  found.segment.reset();  // A segment can be large: free the old one before making the next.
  found = {seed, epoch, prepare(Random(seed), epoch, position, interrupt)};
  auto segment = found.segment;
  const std::scoped_lock lock(latest_mutex_);
  std::swap(found, latest_);
  return segment;
}

}  // namespace tileconv::sampler
