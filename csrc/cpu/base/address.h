// A pointer that knows its element type at run time, so that the code above the leaf kernels is
// written and compiled once for all types.
#pragma once

#include <cstddef>

#include "core/problem.h"
#include "cpu/base/cache.h"

namespace tileconv::cpu {

struct Address {
  std::byte* data = nullptr;
  DType dtype = DType::float32;

  Address() = default;
  // Inputs and results share this type. Nothing writes through an input's address.
  Address(const void* pointer, DType type)
      : data(static_cast<std::byte*>(const_cast<void*>(pointer))), dtype(type) {}

  explicit operator bool() const { return data != nullptr; }
  Address operator+(Index elements) const {
    return {data + elements * element_bytes(dtype), dtype};
  }
};

// Rounds a stride up to an odd number of cache lines: planes that lie a power of two apart would
// compete for the same cache sets.
inline Index staggered(Index elements, DType dtype) {
  const Index line = kCacheLine / element_bytes(dtype);
  return (ceil_div(elements, line) | 1) * line;
}

}  // namespace tileconv::cpu
