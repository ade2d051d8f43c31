// A function with a stack of its own, which can stop halfway and go on later.
#pragma once

#include <cstddef>
#include <vector>

namespace tileconv::emulator {

class Fiber {
 public:
  // The first resume() calls `entry`, which must neither return nor throw.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  void resume();
  // From inside a fiber: goes back to the caller of resume().
  static void yield();

 private:
  void (*entry_)();
  std::vector<std::byte> stack_;
  void* context_[5] = {};
  bool started_ = false;
};

}  // namespace tileconv::emulator
