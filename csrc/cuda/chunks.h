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

// Each piece of kAccess channels keeps its own registers: packing two would wait for their loads.
template <class T, int kAccess = 1>
struct LooseChunk {
  Pack<T, kAccess> pieces[kChunkSize<T> / kAccess];

  TILECONV_DEVICE T operator[](int i) const { return pieces[i / kAccess].at[i % kAccess]; }

  TILECONV_DEVICE Chunk<T> packed() const {
    Chunk<T> chunk;
    TILECONV_UNROLL
    for (int i = 0; i < kChunkSize<T>; ++i) chunk.at[i] = (*this)[i];
    return chunk;
  }
};

// The first `count` channels, and then zeros. If kAccess exceeds 1, it divides `count`, and
// `stride` is 1.
template <int kAccess = 1, class T>
TILECONV_DEVICE LooseChunk<T, kAccess> gather_chunk(const T* first, Index stride, int count) {
  LooseChunk<T, kAccess> chunk;
  TILECONV_UNROLL
  for (int i = 0; i < kChunkSize<T>; i += kAccess) {
    chunk.pieces[i / kAccess] =
        load_global(reinterpret_cast<const Pack<T, kAccess>*>(first), i < count);
    first = advance(first, kAccess > 1 ? kAccess : stride);
  }
  return chunk;
}

// Writes the first `count` channels, on the same terms.
template <int kAccess = 1, class T>
TILECONV_DEVICE void scatter_chunk(T* first, Index stride, int count, const Chunk<T>& chunk) {
  TILECONV_UNROLL
  for (int i = 0; i < kChunkSize<T>; i += kAccess) {
    Pack<T, kAccess> piece;
    TILECONV_UNROLL
    for (int j = 0; j < kAccess; ++j) piece.at[j] = chunk.at[i + j];
    store_global(reinterpret_cast<Pack<T, kAccess>*>(first), piece, i < count);
    first = advance(first, kAccess > 1 ? kAccess : stride);
  }
}

}  // namespace tileconv::cuda
