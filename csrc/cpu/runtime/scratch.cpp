#include "cpu/runtime/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "cpu/runtime/pages.h"
#include "cpu/runtime/threads.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace tileconv::cpu {
namespace {

constexpr auto kHugeBytes = static_cast<Index>(kHugePage);
constexpr Index kGranule = 128 << 10;  // A multiple of any size of small pages.

// A masked load may begin before its buffer. On a page that isn't mapped, that is slow.
constexpr Index kLeadBytes = kCacheLine;

std::atomic<Index> held_bytes{0};

// Mapped, not allocated: malloc would hold on to what a thread lets go of.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { shrink(0); }

  std::byte* data() const { return data_; }
  Index bytes() const { return bytes_; }

  // In huge pages, tiles spread evenly over the sets of L2.
  void grow(Index bytes) {
    shrink(0);
    void* mapped =
        mmap(nullptr, bytes + kHugeBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    const auto before = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(mapped) % kHugePage);
    data_ = static_cast<std::byte*>(mapped) + before;
    bytes_ = bytes;
    held_bytes += bytes;
    if (before > 0) munmap(mapped, before);
    munmap(data_ + bytes, kHugeBytes - before);
#if defined(MADV_HUGEPAGE)
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
  }

  void shrink(Index bytes) {
    if (bytes >= bytes_) return;
    ASAN_UNPOISON_MEMORY_REGION(data_ + bytes, bytes_ - bytes);
    munmap(data_ + bytes, bytes_ - bytes);
    held_bytes -= bytes_ - bytes;
    bytes_ = bytes;
  }

 private:
  std::byte* data_ = nullptr;
  Index bytes_ = 0;
};

Mapping& mapping_of(Scratch::Kind kind) {
  thread_local std::array<Mapping, 2> mappings;
  return mappings[static_cast<int>(kind)];
}

Index kept_bytes(Scratch::Kind kind) {
  const Index threads = current_team_size();
  if (kind == Scratch::Kind::shared) return kSharedBytes / threads / kGranule * kGranule;
  return std::min(kThreadBytes, kTeamBytes / threads / kGranule * kGranule);
}

// The line between buffers lets AddressSanitizer see an overrun.
Index footprint(Index elements, DType dtype) {
  return elements == 0 ? 0 : round_up(elements * element_bytes(dtype), kCacheLine) + kCacheLine;
}

}  // namespace

Index scratch_bytes(const BufferSizes& sizes, DType dtype) {
  Index bytes = 0;
  for (const Index size : sizes) bytes += footprint(size, dtype);
  return bytes == 0 ? 0 : kLeadBytes + bytes;
}

Index held_scratch_bytes() { return held_bytes; }

Scratch::Scratch(Kind kind, const BufferSizes& sizes, DType dtype) : kind_(kind) {
  Mapping& mapping = mapping_of(kind);
  const Index used = scratch_bytes(sizes, dtype);
  if (mapping.bytes() < used) {
    // One huge page, where that may be kept. One more that is partly used would only take memory.
    mapping.grow(std::max(round_up(used, kGranule), std::min(kHugeBytes, kept_bytes(kind))));
  }
  std::byte* next = mapping.data();
  ASAN_POISON_MEMORY_REGION(next, mapping.bytes());
  if (used > 0) next += kLeadBytes;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    buffers_[i] = {next, dtype};
    ASAN_UNPOISON_MEMORY_REGION(next, sizes[i] * element_bytes(dtype));
    next += footprint(sizes[i], dtype);
  }
}

Scratch::~Scratch() { mapping_of(kind_).shrink(kept_bytes(kind_)); }

}  // namespace tileconv::cpu
