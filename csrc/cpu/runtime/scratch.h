// Working memory. Each thread keeps its last block, up to a limit, because fresh pages cost more
// than a small convolution does.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/base/address.h"

namespace tileconv::cpu {

// What a thread may use, beside a small multiple of the weights, and what it keeps between calls.
inline constexpr Index kThreadBytes = 8 << 20;
// Likewise for what the threads of a pass share.
inline constexpr Index kSharedBytes = 16 << 20;
// What all threads of a team keep, however many they are: 1.625 MiB each for 64.
inline constexpr Index kTeamBytes = 104 << 20;

// The elements of each buffer.
using BufferSizes = std::array<Index, 8>;

Index scratch_bytes(const BufferSizes& sizes, DType dtype);

// What all threads of the process hold at this moment.
Index held_scratch_bytes();

// Uninitialised buffers, aligned to cache lines. A thread has one Scratch of each kind at a time.
class Scratch {
 public:
  enum class Kind : std::uint8_t { thread, shared };

  Scratch(Kind kind, const BufferSizes& sizes, DType dtype);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  Address operator[](int buffer) const { return buffers_[buffer]; }

 private:
  Kind kind_;
  std::array<Address, std::tuple_size_v<BufferSizes>> buffers_;
};

}  // namespace tileconv::cpu
