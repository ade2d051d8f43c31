// Finds races in shared memory: two threads touch the same bytes between two barriers, and one of
// them writes. It judges the accesses and not their results, so one run finds them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tileconv::emulator {

// A copy is an asynchronous write, which lasts until it lands.
enum class Access : std::uint8_t { read, write, copy };

class Hazards {
 public:
  explicit Hazards(std::size_t bytes) : cells_(bytes / kCellBytes) {}

  void pass_barrier() { ++now_; }

  // Returns what is wrong with the access, or null.
  const char* note(Access access, std::size_t offset, std::size_t bytes, unsigned thread) {
    for (std::size_t i = offset / kCellBytes; i < (offset + bytes) / kCellBytes; ++i) {
      Cell& cell = cells_[i];
      if (cell.written == kOnItsWay) return "missing wait: access to the target of a copy";
      if (cell.written == now_ && cell.writer != thread) {
        return "missing barrier: access after another thread's write";
      }
      const bool shared_with_reader = cell.read == now_ && cell.reader != thread;
      if (access == Access::read) {
        cell.reader = shared_with_reader ? kSeveral : thread;
        cell.read = now_;
      } else if (shared_with_reader) {
        return "missing barrier: write after another thread's read";
      } else {
        cell.writer = thread;
        cell.written = access == Access::copy ? kOnItsWay : now_;
      }
    }
    return nullptr;
  }

  void land_copy(std::size_t offset, std::size_t bytes) {
    for (std::size_t i = 0; i < bytes; i += kCellBytes) {
      cells_[(offset + i) / kCellBytes].written = now_;
    }
  }

 private:
  using Interval = std::uint64_t;  // Counts barriers.
  static constexpr Interval kOnItsWay = ~Interval{0};
  static constexpr unsigned kSeveral = ~0U;
  static constexpr std::size_t kCellBytes = 2;  // The smallest element.

  struct Cell {
    Interval written = 0, read = 0;
    unsigned writer = 0, reader = 0;
  };

  std::vector<Cell> cells_;
  Interval now_ = 0;
};

}  // namespace tileconv::emulator
