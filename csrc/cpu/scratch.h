// Working memory. Each thread keeps its last block, up to a limit, because fresh pages cost more
// than a small convolution does.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/address.h"
#include "cpu/kernels.h"

namespace tileconv::cpu {

// What a thread may use, beside a small multiple of the weights, and what it keeps between calls.
inline constexpr Index kThreadBytes = 8 << 20;

// A thread keeps the weights that it has prepared for its later tasks, if this many boxes use them
// and they are no larger than this. Sharing them was slower: writes wait for the other cores'
// caches.
inline constexpr Index kBoxesToKeepWeights = 3;
inline constexpr Index kKeptWeightBytes = 4 << 20;

// The elements of each buffer.
using BufferSizes = std::array<Index, 6>;

Index scratch_bytes(const BufferSizes& sizes, DType dtype);

// Rounds a stride up to an odd number of cache lines: planes that lie a power of two apart would
// compete for the same cache sets.
Index staggered(Index elements, DType dtype);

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
