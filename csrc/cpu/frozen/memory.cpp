#include "cpu/frozen/memory.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>

#include "cpu/base/cache.h"
#include "cpu/runtime/pages.h"

namespace tileconv::cpu {
namespace {

// Counted in blocks taken: a few dozen calls of a large network.
constexpr std::uint64_t kLongestIdle = 4096, kTakenBetweenSweeps = 256;
constexpr int kSizeClasses = 56;

// It lies in the cache line before its data.
struct Block {
  int size_class;
  std::uint64_t idle_since;
};

class Pool {
 public:
  Pool() {
    // A child that was forked while another thread held the lock could never take it.
    pthread_atfork([] { pool().mutex_.lock(); }, [] { pool().mutex_.unlock(); },
                   [] { pool().mutex_.unlock(); });
  }
  // Never destroyed, since tensors may outlive every static object.
  static Pool& pool() {
    static Pool* const instance = new Pool;
    return *instance;
  }

  Block* take(int size_class) {
    const std::scoped_lock lock(mutex_);
    if (++taken_ % kTakenBetweenSweeps == 0) free_idle_for(kLongestIdle);
    std::deque<Block*>& blocks = idle_.at(size_class);
    if (blocks.empty()) return nullptr;
    Block* const latest = blocks.back();  // It may still be in a cache.
    blocks.pop_back();
    return latest;
  }

  void give_back(Block* block) {
    const std::scoped_lock lock(mutex_);
    if (keepers_ == 0) return std::free(block);
    block->idle_since = taken_;
    idle_.at(block->size_class).push_back(block);
  }

  void count_keeper(int change) {
    const std::scoped_lock lock(mutex_);
    keepers_ += change;
    if (keepers_ == 0) free_idle_for(0);
  }

  std::size_t idle_bytes() {
    const std::scoped_lock lock(mutex_);
    std::size_t bytes = 0;
    for (int i = 0; i < kSizeClasses; ++i) bytes += idle_.at(i).size() << i;
    return bytes;
  }

 private:
  void free_idle_for(std::uint64_t age) {
    for (std::deque<Block*>& blocks : idle_) {
      for (; !blocks.empty() && taken_ - blocks.front()->idle_since >= age; blocks.pop_front())
        std::free(blocks.front());
    }
  }

  std::mutex mutex_;
  std::array<std::deque<Block*>, kSizeClasses> idle_;  // The oldest first.
  std::uint64_t taken_ = 0;
  Index keepers_ = 0;
};

}  // namespace

void* take_kept_memory(std::size_t bytes) {
  const auto size_class =
      static_cast<int>(std::bit_width(std::max<std::size_t>(bytes, kCacheLine) - 1));
  if (size_class >= kSizeClasses) throw std::bad_alloc();
  void* block = Pool::pool().take(size_class);
  if (block == nullptr) {
    block = std::aligned_alloc(kCacheLine, kCacheLine + (std::size_t{1} << size_class));
    if (block == nullptr) throw std::bad_alloc();
    advise_huge_pages(block, kCacheLine + bytes);
    new (block) Block{size_class, 0};
  }
  return static_cast<std::byte*>(block) + kCacheLine;
}

void give_back_kept_memory(void* data) {
  Pool::pool().give_back(reinterpret_cast<Block*>(static_cast<std::byte*>(data) - kCacheLine));
}

std::size_t idle_kept_bytes() { return Pool::pool().idle_bytes(); }

KeepingMemory::KeepingMemory() { Pool::pool().count_keeper(1); }
KeepingMemory::~KeepingMemory() { Pool::pool().count_keeper(-1); }

}  // namespace tileconv::cpu
