#include "../runtime.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "machine.h"

namespace tileconv::test {

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  // A test touches little of a larger piece, so that gets addresses alone.
  constexpr std::size_t kLargestOnTheHeap = std::size_t{1} << 30;
  if (bytes > kLargestOnTheHeap) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    return {static_cast<std::byte*>(data), [bytes](std::byte* memory) { munmap(memory, bytes); }};
  }
  static constexpr std::align_val_t kAsCudaMalloc{256};
  void* data = std::memset(operator new(bytes, kAsCudaMalloc), emulator::kNanByte, bytes);
  return {static_cast<std::byte*>(data),
          [](std::byte* memory) { operator delete(memory, kAsCudaMalloc); }};
}

void transfer(void* target, const void* source, std::size_t bytes) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

std::vector<int> architectures() { return {80, 75}; }

void on_device(int architecture, int schedule, const std::function<void()>& run) {
  emulator::settings.architecture = architecture;
  emulator::settings.order = emulator::kOrders.at(schedule % kSchedules);
  run();
}

}  // namespace tileconv::test
