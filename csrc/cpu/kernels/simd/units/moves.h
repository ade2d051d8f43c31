// Copies of bfloat16 values as they are. kernels.h has the contracts of those in a CopyKernels.
#pragma once

#include "cpu/kernels/pairs.h"
#include "cpu/kernels/simd/copy.h"
#include "cpu/kernels/simd/units/instructions.h"

namespace tileconv::cpu::TILECONV_TARGET {

using Short = std::uint16_t;
inline constexpr Index kShorts = kLanes<Short>;

// These two take the first `count` values of a vector, or all if it has no more.
template <class V>
TILECONV_INLINE V read_up_to(const Short* from, Index count) {
  const Index bytes = count * Index{sizeof(Short)};
  return bytes >= Index{sizeof(V)} ? read<V>(from) : read_first<V>(from, static_cast<int>(bytes));
}

template <class V>
TILECONV_INLINE void write_up_to(Short* to, V value, Index count) {
  const Index bytes = count * Index{sizeof(Short)};
  if (bytes >= Index{sizeof(V)}) return write(to, value);
  write_first(to, value, static_cast<int>(bytes));
}

// With kZeros, it writes zeros instead.
template <bool kZeros>
void move_rows(const void* source, void* target, const CopyAxis* axes, Traffic traffic) {
  const CopyAxis down = axes[2];
  const Index rest = axes[3].size % kShorts, whole = axes[3].size - rest;
  const Index fmas = down.size * (whole / kShorts + (rest > 0 ? 1 : 0)) * kFmasOfCopy;
  walk<2>(static_cast<const Short*>(source), static_cast<Short*>(target), axes,
          [=](const Short* plane, Short* to_plane) {
            prefetch_ahead(traffic.prefetch, fmas);
            for (Index row = 0; row < down.size; ++row) {
              const Short* const from = plane + row * down.from;
              Short* const to = to_plane + row * down.to;
              for (Index i = 0; i < whole; i += kShorts) {
                write(to + i, kZeros ? Shorts{} : read<Shorts>(from + i));
              }
              if (rest == 0) continue;
              write_up_to(to + whole, kZeros ? Shorts{} : read_up_to<Shorts>(from + whole, rest),
                          rest);
            }
          });
}

inline void zero_rows(void* target, const CopyAxis* axes) {
  move_rows<true>(target, target, axes, {});
}

// Of at most 32 rows of 16 values. Two rows make one of pairs, and those are transposed as words.
TILECONV_INLINE void transpose_block(const Short* from, Index from_stride, Short* to,
                                     Index to_stride, Index height, Index width) {
  Words pairs[kSumLanes];
  TILECONV_UNROLL
  for (int i = 0; i < kShorts; ++i) {
    const Words row =
        i < height ? vpmovzxwd(read_up_to<Halves>(from + i * from_stride, width)) : Words{};
    pairs[i / 2] = i % 2 == 0 ? row : pairs[i / 2] | row << 16;
  }
  transpose(pairs);
  TILECONV_UNROLL
  for (int i = 0; i < kSumLanes; ++i) {
    if (i < width) write_up_to(to + i * to_stride, pairs[i], height);
  }
}

inline void move_transposed(const void* source, void* target, const CopyAxis* axes,
                            Traffic traffic) {
  const CopyAxis down = axes[2], across = axes[3];
  walk<2>(static_cast<const Short*>(source), static_cast<Short*>(target), axes,
          [=](const Short* plane, Short* to_plane) {
            for (Index i = 0; i < down.size; i += kShorts) {
              for (Index j = 0; j < across.size; j += kSumLanes) {
                prefetch_ahead(traffic.prefetch, kSumLanes * kFmasOfCopy);
                const Short* from = plane + i * down.from + j;
                Short* to = to_plane + j * across.to + i;
                const Index height = down.size - i, width = across.size - j;
                if (height >= kShorts && width >= kSumLanes) {
                  transpose_block(from, down.from, to, across.to, kShorts, kSumLanes);
                } else {
                  transpose_block(from, down.from, to, across.to, height, width);
                }
              }
            }
          });
}

inline void move_scattered(const void* source, void* target, const CopyAxis* axes,
                           Traffic /*traffic*/) {
  const CopyAxis inner = axes[3];
  walk<3>(static_cast<const Short*>(source), static_cast<Short*>(target), axes,
          [inner](const Short* from, Short* to) {
            if (inner.from != 2 || inner.to != 1) {
              for (Index i = 0; i < inner.size; ++i) to[i * inner.to] = from[i * inner.from];
              return;
            }
            for (Index i = 0; i < inner.size; i += kSumLanes) {
              const Index count = smaller(inner.size - i, kSumLanes);
              const auto pairs = read_up_to<Words>(from + 2 * i, 2 * count - 1);
              write_up_to(to + i, __builtin_convertvector(pairs, Halves), count);
            }
          });
}

inline void interleave_terms(void* terms, Index count) {
  for (Index k = 0; k < count; k += 2) {
    Short* const first = static_cast<Short*>(terms) + k * kPanelWidth;
    const Shorts even = read<Shorts>(first), odd = read<Shorts>(first + kPanelWidth);
    using Pattern = Interleave<kShorts, kShorts>;
    constexpr std::make_integer_sequence<int, kShorts> kAll;
    write(first, shuffle<Pattern, 0>(even, odd, kAll));
    write(first + kPanelWidth, shuffle<Pattern, 1>(even, odd, kAll));
  }
}

}  // namespace tileconv::cpu::TILECONV_TARGET
