// Memory for the tensors inside frozen models. What is given back is kept for the next call, since
// malloc would return it to the system, and fresh pages cost more than a thin layer does.
//
// Sizes are rounded up to a power of two, whose untouched pages cost nothing. A block that lies
// idle for long is freed, and so are all once nobody is KeepingMemory.
#pragma once

#include <cstddef>

namespace tileconv::cpu {

// Aligned to a cache line. Throws std::bad_alloc.
void* take_kept_memory(std::size_t bytes);
void give_back_kept_memory(void* data);
std::size_t idle_kept_bytes();

class KeepingMemory {
 public:
  KeepingMemory();
  ~KeepingMemory();
  KeepingMemory(const KeepingMemory&) = delete;
  KeepingMemory& operator=(const KeepingMemory&) = delete;
};

}  // namespace tileconv::cpu
