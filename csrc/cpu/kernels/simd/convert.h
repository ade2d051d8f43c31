// Between the stored types and vectors of the compute type. Narrowing rounds to nearest even.
#pragma once

#include <cstdint>

#include "cpu/kernels/simd/vector.h"

namespace tileconv::cpu::TILECONV_TARGET {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

using Floats = Vector<float>;
using Words = Vector<std::uint32_t>;
using Halves = Vector<std::uint16_t, kLanes<float>>;

TILECONV_INLINE Words bits(Floats value) { return __builtin_bit_cast(Words, value); }
TILECONV_INLINE Floats from_bits(Words value) { return __builtin_bit_cast(Floats, value); }

TILECONV_INLINE Words extend(Halves value) {
#if defined(TILECONV_AVX2)  // GCC would extend the two halves of the register separately.
  return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

// `Raw` holds one stored value for each lane of the compute type.
template <class Stored>
struct Format {
  using Raw = Vector<Stored>;
  TILECONV_INLINE static Raw widen(Raw value) { return value; }
  TILECONV_INLINE static Raw narrow(Raw value) { return value; }
};

template <>
struct Format<BFloat16> {
  using Raw = Halves;
  TILECONV_INLINE static Floats widen(Raw value) { return from_bits(extend(value) << 16); }
  TILECONV_INLINE static Raw narrow(Floats value) {
    constexpr std::uint32_t kNan = 0x7fc0;
    const Words rounded = (bits(value) + 0x7fff + ((bits(value) >> 16) & 1)) >> 16;
    // NOLINTNEXTLINE(misc-redundant-expression): true unless NaN, which rounding may turn into 0.
    return __builtin_convertvector(value == value ? rounded : kNan, Halves);
  }
};

template <>
struct Format<Float16> {
  using Raw = Halves;
#if defined(TILECONV_AVX512)
  TILECONV_INLINE static Floats widen(Raw value) {
    return _mm512_cvtph_ps(__builtin_bit_cast(__m256i, value));
  }
  TILECONV_INLINE static Raw narrow(Floats value) {
    return __builtin_bit_cast(Raw, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(TILECONV_AVX2)
  TILECONV_INLINE static Floats widen(Raw value) {
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, value));
  }
  TILECONV_INLINE static Raw narrow(Floats value) {
    return __builtin_bit_cast(Raw, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(TILECONV_NEON)
  TILECONV_INLINE static Floats widen(Raw value) {
    return vcvt_f32_f16(vreinterpret_f16_u16(value));
  }
  TILECONV_INLINE static Raw narrow(Floats value) {
    return vreinterpret_u16_f16(vcvt_f16_f32(value));
  }
#else
  static constexpr int kExtraBits = 13;  // Of float32's mantissa.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  static constexpr std::uint32_t kInfinity = 0x7c00, kNan = 0x7e00, kSmallestNormal = 0x0400;
  // The last place of 0.5f is float16's subnormal step, so adding it aligns and rounds a subnormal.
  static constexpr float kAligner = 0.5F;

  TILECONV_INLINE static Floats widen(Raw value) {
    const Words size = extend(value) & 0x7fff;
    const Words normal = (size << kExtraBits) + kRebias;
    const Words subnormal = bits(from_bits(bits(splat(kAligner)) + size) - kAligner);
    const Words finite = size < kSmallestNormal ? subnormal : normal;
    return from_bits((size < kInfinity ? finite : normal + kRebias) | (extend(value) >> 15 << 31));
  }
  TILECONV_INLINE static Raw narrow(Floats value) {
    const Words size = bits(value) & 0x7fffffff;
    const Words normal = (size - kRebias + 0xfff + ((size >> kExtraBits) & 1)) >> kExtraBits;
    const Words subnormal = bits(from_bits(size) + kAligner) - bits(splat(kAligner));
    Words half = normal < kInfinity ? normal : kInfinity;
    half = size < (kSmallestNormal << kExtraBits) + kRebias ? subnormal : half;
    half = size > 0x7f800000 ? kNan : half;
    return __builtin_convertvector(half | (bits(value) >> 31 << 15), Halves);
  }
#endif
};

template <class Stored>
TILECONV_INLINE auto load(const Stored* from) {
  return Format<Stored>::widen(read<typename Format<Stored>::Raw>(from));
}

template <class Stored, class V>
TILECONV_INLINE void store(Stored* to, V value) {
  write(to, Format<Stored>::narrow(value));
}

// Whether so many neighbouring vectors are whole lines, and can be written past the caches.
template <class Stored, int kVectors = 1>
inline constexpr bool kStreamsLines =
    kVectorBytes >= 32 && kVectors * kVectorBytes % 64 == 0 && sizeof(Stored) >= sizeof(float);

// `to` is aligned to a vector.
template <class Stored, class V>
TILECONV_INLINE void stream(Stored* to, V value) {
#if defined(TILECONV_AVX512)
  if constexpr (kStreamsLines<Stored>)
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __builtin_bit_cast(__m512i, value));
#elif defined(TILECONV_AVX2)
  if constexpr (kStreamsLines<Stored, 2>)
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __builtin_bit_cast(__m256i, value));
#endif
  store(to, value);
}

// Streams only what is aligned.
template <int kVectors = 1, class Stored, class V>
TILECONV_INLINE void store_or_stream(Stored* to, V value, bool streams) {
  const std::uintptr_t forbidden = streams ? kVectorBytes - 1 : ~std::uintptr_t{0};
  if (kStreamsLines<Stored, kVectors> &&
      __builtin_expect((reinterpret_cast<std::uintptr_t>(to) & forbidden) == 0, 0))
    return stream(to, value);
  store(to, value);
}

// These two take fewer lanes than a vector has.
template <class Stored>
TILECONV_INLINE auto load_first(const Stored* from, Index count) {
  const auto bytes = static_cast<int>(count * sizeof(Stored));
  return Format<Stored>::widen(read_first<typename Format<Stored>::Raw>(from, bytes));
}

template <class Stored, class V>
TILECONV_INLINE void store_first(Stored* to, V value, Index count) {
  write_first(to, Format<Stored>::narrow(value), static_cast<int>(count * sizeof(Stored)));
}

}  // namespace tileconv::cpu::TILECONV_TARGET
