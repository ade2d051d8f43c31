// Vectors of TILECONV_VECTOR_BYTES bytes, on the GCC and Clang vector extensions.
//
// The files in this folder are compiled once for each instruction set, into the namespace
// TILECONV_TARGET. They call no inline function from outside it, std's included (see kernels.h).
#pragma once

#include <cstdint>

#include "core/index.h"

#if defined(TILECONV_AVX512) || defined(TILECONV_AVX2)
#include <immintrin.h>
#elif defined(TILECONV_NEON)
#include <arm_neon.h>
#endif

#define TILECONV_INLINE [[gnu::always_inline]] inline
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define TILECONV_UNROLL _Pragma("GCC unroll 32")
#define TILECONV_ROLLED _Pragma("GCC unroll 1")

namespace tileconv::cpu::TILECONV_TARGET {

inline constexpr int kVectorBytes = TILECONV_VECTOR_BYTES;
inline constexpr int kVectorRegisters = TILECONV_VECTOR_REGISTERS;

template <class T>
inline constexpr int kLanes = kVectorBytes / static_cast<int>(sizeof(T));

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));  // NOLINT(modernize-use-using)
};
template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::type;

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }

template <class V>
TILECONV_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
TILECONV_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

template <class T>
TILECONV_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // Unlike adding zero, this keeps -0 and costs nothing.
}

// Hides how a pointer was made. GCC would keep its base and its offset apart, in one more register.
template <class T>
TILECONV_INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// For a vector with several uses. GCC would read it from memory again in each FMA.
template <int kUses, class V>
TILECONV_INLINE V loaded_once(V value) {
#if defined(TILECONV_AVX512) || defined(TILECONV_AVX2)
  if constexpr (kUses > 1) asm("" : "+v"(value));
#endif
  return value;
}

// a * b + c. Contraction is off, so this is the only place where the two are fused.
template <class V>
TILECONV_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(a[0]) == sizeof(float);
#if defined(TILECONV_AVX512)
  if constexpr (kSingle)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#elif defined(TILECONV_AVX2)
  if constexpr (kSingle)
    return _mm256_fmadd_ps(a, b, c);
  else
    return _mm256_fmadd_pd(a, b, c);
#elif defined(TILECONV_NEON)
  if constexpr (kSingle)
    return vfmaq_f32(c, a, b);
  else
    return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// sum = fma(a, b, sum), in the sum's own register. In an unrolled loop that uses all registers, GCC
// would move the sums around, and spill one. But if a has just one use, it should be free to load
// and broadcast that within the FMA.
template <int kUses = 2, class V>
TILECONV_INLINE void accumulate(V& sum, V a, V b) {
#if defined(TILECONV_AVX512) || defined(TILECONV_AVX2)
  if constexpr (kUses > 1 && sizeof(a[0]) == sizeof(float)) {
    V result = sum;
    asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    sum = result;
    return;
  }
#endif
  sum = fma(a, b, sum);
}

template <class T, int kCount = kLanes<T>>
TILECONV_INLINE T sum_of_lanes(Vector<T, kCount> value) {
  if constexpr (kCount == 2) {
    return value[0] + value[1];
  } else {
    using Half = Vector<T, kCount / 2>;
    const auto* bytes = reinterpret_cast<const char*>(&value);
    return sum_of_lanes<T, kCount / 2>(read<Half>(bytes) + read<Half>(bytes + sizeof(Half)));
  }
}

// Copies an even number of bytes, fewer than 2 * kBytes, in pieces of fixed sizes.
template <int kBytes>
TILECONV_INLINE void copy_short(const char* from, char* to, int bytes) {
  if ((bytes & kBytes) != 0) {
    __builtin_memcpy(to, from, kBytes);
    from += kBytes;
    to += kBytes;
  }
  if constexpr (kBytes > 2) copy_short<kBytes / 2>(from, to, bytes);
}

// Reads the first `bytes` of a vector, fewer than all, and touches no memory beyond. The rest is 0.
template <class V>
TILECONV_INLINE V read_first(const void* from, int bytes) {
#if defined(TILECONV_AVX512)
  const __m512i words = _mm512_maskz_loadu_epi16((1U << (bytes / 2)) - 1, from);
  return read<V>(&words);
#elif defined(TILECONV_AVX2)
  constexpr Vector<int> kLane = {0, 1, 2, 3, 4, 5, 6, 7};
  const auto mask = __builtin_bit_cast(__m256i, kLane < bytes / 4);
  auto words =
      __builtin_bit_cast(Vector<int>, _mm256_maskload_epi32(static_cast<const int*>(from), mask));
  if (sizeof(V) < kVectorBytes && bytes % 4 != 0) {
    const int last = read<std::uint16_t>(static_cast<const char*>(from) + bytes - 2);
    words |= (kLane == bytes / 4) & last;
  }
  return read<V>(&words);
#else
  V value{};
  copy_short<sizeof(V) / 2>(static_cast<const char*>(from), reinterpret_cast<char*>(&value), bytes);
  return value;
#endif
}

template <class V>
TILECONV_INLINE void write_first(void* to, V value, int bytes) {
#if defined(TILECONV_AVX512)
  const unsigned mask = (1U << (bytes / 2)) - 1;
  if constexpr (sizeof(V) == kVectorBytes) {
    _mm512_mask_storeu_epi16(to, mask, __builtin_bit_cast(__m512i, value));
  } else {
    _mm256_mask_storeu_epi16(to, mask, __builtin_bit_cast(__m256i, value));
  }
#else  // AVX2's masked stores are many times slower than this on AMD.
  copy_short<sizeof(V) / 2>(reinterpret_cast<const char*>(&value), static_cast<char*>(to), bytes);
#endif
}

}  // namespace tileconv::cpu::TILECONV_TARGET
