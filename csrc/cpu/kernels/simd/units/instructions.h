// The instructions of the bfloat16 units. The files in this folder are compiled twice, with 64-byte
// vectors: on these instructions, and on the stand-ins of stand_ins.h. Nothing else differs.
#pragma once

#include <cstdint>

#include "cpu/kernels/simd/convert.h"

namespace tileconv::cpu::TILECONV_TARGET {

using Shorts = Vector<std::uint16_t>;

inline constexpr int kTiles = 8;

// What LDTILECFG reads.
struct alignas(64) TileShapes {
  std::uint8_t palette, start_row, reserved[14];
  std::uint16_t row_bytes[2 * kTiles];
  std::uint8_t rows[2 * kTiles];
};
static_assert(sizeof(TileShapes) == 64);

#if defined(TILECONV_AVX512)
TILECONV_INLINE Floats vdpbf16ps(Floats sums, Words a, Words b) {
  return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
}

TILECONV_INLINE Shorts vcvtne2ps2bf16(Floats high, Floats low) {
  return __builtin_bit_cast(Shorts, _mm512_cvtne2ps_pbh(high, low));
}

// GCC would make `extend` of four shuffles.
TILECONV_INLINE Words vpmovzxwd(Halves values) {
  return __builtin_bit_cast(Words, _mm512_cvtepu16_epi32(__builtin_bit_cast(__m256i, values)));
}

// GCC 12's intrinsics for AMX don't tell the compiler all the memory that they read. It may then
// drop or delay the stores before them.
TILECONV_INLINE void ldtilecfg(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

TILECONV_INLINE void tilerelease() { asm volatile("tilerelease"); }

template <int kTile>
TILECONV_INLINE void tilezero() {
  asm volatile("tilezero %%tmm%c0" : : "n"(kTile));
}

template <int kTile>
TILECONV_INLINE void tileloadd(const void* first, Index stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(first), "r"(stride), "n"(kTile) : "memory");
}

template <int kTile>
TILECONV_INLINE void tilestored(void* first, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(first), "r"(stride), "n"(kTile) : "memory");
}

template <int kSums, int kA, int kB>
TILECONV_INLINE void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
}
#endif

}  // namespace tileconv::cpu::TILECONV_TARGET

#if !defined(TILECONV_AVX512)
#include "cpu/kernels/simd/units/stand_ins.h"
#endif
