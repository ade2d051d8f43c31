#include "cpu/runtime/zeroed_memory.h"

#include <atomic>
#include <cstring>
#include <new>

#include "cpu/base/cache.h"
#include "cpu/runtime/pages.h"

namespace tileconv::cpu {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
std::atomic<std::size_t> held{0};

}  // namespace

ZeroedMemory::ZeroedMemory(std::size_t bytes)
    : data_(static_cast<std::byte*>(operator new(bytes, kAlignment)), {bytes}) {
  held += bytes;
  advise_huge_pages(data(), bytes);
  std::memset(data(), 0, bytes);
}

void ZeroedMemory::Free::operator()(std::byte* data) const {
  held -= bytes;
  operator delete(data, kAlignment);
}

bool ZeroedMemory::operator==(const ZeroedMemory& other) const {
  const std::size_t bytes = data_.get_deleter().bytes;
  return bytes == other.data_.get_deleter().bytes && std::memcmp(data(), other.data(), bytes) == 0;
}

Index ZeroedMemory::held_bytes() { return static_cast<Index>(held.load()); }

}  // namespace tileconv::cpu
