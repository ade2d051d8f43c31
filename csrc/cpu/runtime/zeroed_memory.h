// Memory for packed weights that outlive a call.
#pragma once

#include <cstddef>
#include <memory>

#include "core/index.h"

namespace tileconv::cpu {

// It is aligned to a cache line, and begins as zeros, so that equal packings have equal bytes.
class ZeroedMemory {
 public:
  explicit ZeroedMemory(std::size_t bytes = 0);

  std::byte* data() const { return data_.get(); }
  bool operator==(const ZeroedMemory& other) const;

  static Index held_bytes();  // By all of them.

 private:
  struct Free {
    std::size_t bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
};

}  // namespace tileconv::cpu
