// Element types, and the 16-byte chunk of channels in which kernels move them.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/problem.h"

namespace tileconv::cuda {

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

template <DType kDType>
using ElementType =
    std::conditional_t<element_bytes(kDType) == 2,
                       std::conditional_t<kDType == DType::bfloat16, BFloat16, Float16>,
                       std::conditional_t<kDType == DType::float32, float, double>>;

// The type in which products of T are summed.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr int sum_bytes(DType dtype) { return dtype == DType::float64 ? 8 : 4; }

inline constexpr int kWarpSize = 32;
// The widest access of one thread, and the unit of cp.async and ldmatrix.
inline constexpr int kChunkBytes = 16;

// Neighbouring elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

template <class T>
inline constexpr int kChunkSize = kChunkBytes / sizeof(T);
template <class T>
using Chunk = Pack<T, kChunkSize<T>>;

constexpr int chunk_size(DType dtype) {
  return kChunkBytes / static_cast<int>(element_bytes(dtype));
}

// Calls `visitor` with a value of the element type.
template <class Visitor>
void visit_element_type(DType dtype, Visitor visitor) {
  if (dtype == DType::float32) return visitor(float{});
  if (dtype == DType::float64) return visitor(double{});
  if (dtype == DType::bfloat16) return visitor(BFloat16{});
  return visitor(Float16{});
}

// The most channels, up to a chunk, that one aligned access can move anywhere in this tensor, if
// they are taken in runs of `channels` from channel 0 on.
inline int widest_access(const void* data, DType dtype, const ActivationStrides& strides,
                         Index batch, Index channels, const Extents& extents) {
  if (strides.channel != 1 || channels == 0) return 1;
  auto steps = static_cast<Index>(reinterpret_cast<std::uintptr_t>(data)) / element_bytes(dtype);
  steps |= chunk_size(dtype) | channels | (batch == 1 ? 0 : strides.batch);
  for (int a = 0; a < kAxes; ++a) steps |= extents[a] == 1 ? 0 : strides.space[a];
  return 1 << std::countr_zero(static_cast<std::uint64_t>(steps));
}

}  // namespace tileconv::cuda
