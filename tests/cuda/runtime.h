// What a test needs of the device: emulator/runtime.cpp on the host, gpu_runtime.cu on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace tileconv::test {

// Exactly this many bytes, so that a sanitizer sees an access past them. They hold no value yet.
std::shared_ptr<std::byte> allocate(std::size_t bytes);
// In either direction, after the kernels that are queued.
void transfer(void* target, const void* source, std::size_t bytes);

// Those that a test may plan for, the newest first: 80 and 75 in the emulator, and one on a GPU.
std::vector<int> architectures();

// Calls `run` for code of this architecture. Each `schedule` orders the emulator's threads anew.
inline constexpr int kSchedules = 3;
void on_device(int architecture, int schedule, const std::function<void()>& run);

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(std::span<const T> values)
      : size_(values.size()), bytes_(allocate(values.size_bytes())) {
    transfer(data(), values.data(), values.size_bytes());
  }

  T* data() const { return reinterpret_cast<T*>(bytes_.get()); }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    transfer(values.data(), data(), size_ * sizeof(T));
    return values;
  }

 private:
  std::size_t size_;
  std::shared_ptr<std::byte> bytes_;
};

}  // namespace tileconv::test
