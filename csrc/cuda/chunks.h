// Moves a chunk of channels to or from global memory, in pieces as wide as the tensor allows.
#pragma once

#include "cuda/device.h"

namespace tileconv::cuda {

// Offsets are summed from parts that may lie far out in the padding. They wrap round harmlessly,
// because only those that end inside the tensor are used.
using Offset = std::uint64_t;

template <class T>
TILECONV_DEVICE T* advance(T* data, Offset elements) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(data) + elements * sizeof(T));
}

// Each piece of kAccess channels stays as it was loaded: to pack or unpack halves would wait for
// their load, before the next one has started.
template <class T, int kAccess = 1>
struct LooseChunk {
  static constexpr bool kInPairs = sizeof(T) == 2 && kAccess > 1;
  using Piece =
      std::conditional_t<kInPairs, Pack<std::uint32_t, (kAccess + 1) / 2>, Pack<T, kAccess>>;
  Piece pieces[kChunkSize<T> / kAccess];

  TILECONV_DEVICE T operator[](int i) const {
    const Piece& piece = pieces[i / kAccess];
    if constexpr (kInPairs) {
      return {static_cast<std::uint16_t>(piece.at[i % kAccess / 2] >> (i % 2 * 16))};
    } else {
      return piece.at[i % kAccess];
    }
  }

  TILECONV_DEVICE Chunk<T> packed() const {
    Chunk<T> chunk;
    TILECONV_UNROLL
    for (int i = 0; i < kChunkSize<T>; ++i) chunk.at[i] = (*this)[i];
    return chunk;
  }
};

// The first `count` channels, and then zeros. If kAccess exceeds 1, it divides `count`, and
// `stride` is 1. Channels from kMost on are always zeros.
template <int kAccess = 1, int kMost = kChunkBytes, class T>
TILECONV_DEVICE LooseChunk<T, kAccess> gather_chunk(const T* first, Index stride, int count) {
  using Piece = typename LooseChunk<T, kAccess>::Piece;
  LooseChunk<T, kAccess> chunk{};
  TILECONV_UNROLL
  for (int i = 0; i < kChunkSize<T> && i < kMost; i += kAccess) {
    chunk.pieces[i / kAccess] = load_global(reinterpret_cast<const Piece*>(first), i < count);
    first = advance(first, kAccess > 1 ? kAccess : stride);
  }
  return chunk;
}

// Writes the first `count` channels, on the same terms.
template <int kAccess = 1, int kMost = kChunkBytes, class T>
TILECONV_DEVICE void scatter_chunk(T* first, Index stride, int count, const Chunk<T>& chunk) {
  TILECONV_UNROLL
  for (int i = 0; i < kChunkSize<T> && i < kMost; i += kAccess) {
    Pack<T, kAccess> piece;
    TILECONV_UNROLL
    for (int j = 0; j < kAccess; ++j) piece.at[j] = chunk.at[i + j];
    store_global(reinterpret_cast<Pack<T, kAccess>*>(first), piece, i < count);
    first = advance(first, kAccess > 1 ? kAccess : stride);
  }
}

}  // namespace tileconv::cuda
