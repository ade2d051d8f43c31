#include "cpu/runtime/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <fstream>
#include <iterator>
#include <memory>

namespace tileconv::cpu {

#if defined(MADV_HUGEPAGE)
namespace {

// Advised memory between other memory is a mapping of its own, and a process that reaches Linux's
// limit of 65,530 can allocate no more. Counting them takes as long as faulting in a few results.
bool has_mappings_to_spare() {
  constexpr std::ptrdiff_t kMostMappings = 8192;
  constexpr unsigned kCallsBetweenCounts = 1024;
  static std::atomic<unsigned> calls{0};
  static std::atomic<bool> has_room{true};
  if (++calls % kCallsBetweenCounts == 0) {
    std::ifstream lines("/proc/self/maps");
    has_room = std::count(std::istreambuf_iterator(lines), {}, '\n') < kMostMappings;
  }
  return has_room;
}

}  // namespace

void advise_huge_pages(void* data, std::size_t bytes) {
  // With a page to spare at each end, which covers the allocator's own records, the advice for
  // neighbouring results joins up into one mapping.
  static const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t begin = (reinterpret_cast<std::uintptr_t>(data) / page - 1) * page;
  const std::uintptr_t end = ((reinterpret_cast<std::uintptr_t>(data) + bytes) / page + 2) * page;
  const bool holds_a_huge_page = std::align(kHugePage, kHugePage, data, bytes) != nullptr;
  if (!holds_a_huge_page || !has_mappings_to_spare()) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it begins before the result.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}
#else
void advise_huge_pages(void* /*data*/, std::size_t /*bytes*/) {}
#endif

}  // namespace tileconv::cpu
