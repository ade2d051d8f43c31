#include "cpu/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/convolution.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace tileconv::cpu {
namespace {

constexpr Index kHugePage = Index{2} << 20;

struct Block {
  std::unique_ptr<std::byte, decltype(&std::free)> memory{nullptr, std::free};
  Index bytes = 0;
};

Block& block_of(Scratch::Kind kind) {
  thread_local std::array<Block, 2> blocks;
  return blocks[static_cast<int>(kind)];
}

// The line between buffers lets AddressSanitizer see an overrun.
Index footprint(Index elements, DType dtype) {
  return round_up(elements * element_bytes(dtype), kCacheLine) + kCacheLine;
}

}  // namespace

Index scratch_bytes(const BufferSizes& sizes, DType dtype) {
  Index bytes = 0;
  for (const Index size : sizes) bytes += footprint(size, dtype);
  return bytes;
}

Index staggered(Index elements, DType dtype) {
  const Index line = kCacheLine / element_bytes(dtype);
  return (ceil_div(elements, line) | 1) * line;
}

Scratch::Scratch(Kind kind, const BufferSizes& sizes, DType dtype) : kind_(kind) {
  Block& block = block_of(kind);
  const Index used = scratch_bytes(sizes, dtype);
  const Index needed = round_up(used, kHugePage);
  if (block.bytes < needed) {
    block = Block{};
    // In huge pages, tiles spread evenly over the sets of L2.
    block.memory.reset(static_cast<std::byte*>(std::aligned_alloc(kHugePage, needed)));
    if (!block.memory) throw std::bad_alloc();
    block.bytes = needed;
    // Beyond the first, one that is partly used would only add to the resident memory.
    advise_huge_pages(block.memory.get(), std::max(used, kHugePage));
  }
  std::byte* next = block.memory.get();
  ASAN_POISON_MEMORY_REGION(next, block.bytes);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    buffers_[i] = {next, dtype};
    ASAN_UNPOISON_MEMORY_REGION(next, sizes[i] * element_bytes(dtype));
    next += footprint(sizes[i], dtype);
  }
}

Scratch::~Scratch() {
  Block& block = block_of(kind_);
  if (block.bytes > kThreadBytes) block = Block{};
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (std::align(kHugePage, kHugePage, data, bytes) == nullptr) return;
  // Only advice: where it is refused, small pages do as well, more slowly.
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace tileconv::cpu
