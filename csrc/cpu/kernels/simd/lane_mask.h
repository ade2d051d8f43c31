// Loads of some of a vector's lanes, given as bits. The others are 0, and touch no memory.
#pragma once

#include "cpu/kernels/simd/vector.h"

namespace tileconv::cpu::TILECONV_TARGET {

#if defined(TILECONV_AVX512)
inline constexpr bool kMasksLanes = true;

template <class T>
TILECONV_INLINE auto lane_mask(std::uint64_t bits) {
  return static_cast<__mmask16>(bits);
}
TILECONV_INLINE Vector<float> load_masked(const float* from, __mmask16 mask) {
  return _mm512_maskz_loadu_ps(mask, from);
}
TILECONV_INLINE Vector<double> load_masked(const double* from, __mmask16 mask) {
  return _mm512_maskz_loadu_pd(static_cast<__mmask8>(mask), from);
}
#elif defined(TILECONV_AVX2)
inline constexpr bool kMasksLanes = true;

// Each lane's bit becomes its sign.
template <class T>
TILECONV_INLINE auto lane_mask(std::uint64_t bits) {
  const __m256i all = _mm256_set1_epi32(static_cast<int>(bits));
  return _mm256_sllv_epi32(all, sizeof(T) == sizeof(float)
                                    ? _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24)
                                    : _mm256_setr_epi32(31, 31, 30, 30, 29, 29, 28, 28));
}
template <class T>
TILECONV_INLINE Vector<T> load_masked(const T* from, __m256i mask) {
  return __builtin_bit_cast(Vector<T>,
                            _mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
}
#else
inline constexpr bool kMasksLanes = false;

template <class T>
TILECONV_INLINE auto lane_mask(std::uint64_t bits) {
  return bits;
}
template <class T>
[[gnu::noinline]] Vector<T> load_masked(const T* from, std::uint64_t mask) {
  Vector<T> value{};
  for (int lane = 0; lane < kLanes<T>; ++lane) value[lane] = (mask >> lane & 1) ? from[lane] : 0;
  return value;
}
#endif

}  // namespace tileconv::cpu::TILECONV_TARGET
