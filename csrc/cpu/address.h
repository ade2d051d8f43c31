// A pointer that knows its element type at run time, so that the code above the leaf kernels is
// written and compiled once for all types.
#pragma once

#include <cstddef>

#include "core/problem.h"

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

// The three tensors of a Problem, and a bias that may be null.
struct Operands {
  Address x, w, y, bias;
};

}  // namespace tileconv::cpu
