// Fetches what a task will need next while it multiplies. Otherwise staging would wait for memory
// with the FMA units idle, and then the products would run with the memory idle.
#pragma once

#include <vector>

#include "cpu/kernels/kernels.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

class PrefetchQueue {
 public:
  void clear() {
    runs_.clear();
    lines_ = 0;
  }
  // Queues the cache lines of a region, unless the whole tensor is small enough to be in cache.
  void add(const View& view, const Region& region);
  // Elements that follow each other, and come from far away however few they are.
  void add(Address first, Index elements);
  // Spreads the queue over products of this many vector FMAs in all.
  Prefetch* spread_over(Index fmas);

 private:
  std::vector<ByteRuns> runs_;
  Index lines_ = 0;
  Prefetch prefetch_;
};

}  // namespace tileconv::cpu
