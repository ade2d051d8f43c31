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
  if (count >= kShorts) return write(to, value);
  write_first(to, value, static_cast<int>(count * sizeof(Short)));
}

// Calls move(from, to, count) for the vectors of each row.
template <class Move>
TILECONV_INLINE void for_each_vector(const void* source, void* target, const CopyAxis* axes,
                                     Prefetch* prefetch, Move move) {
  const CopyAxis down = axes[2];
  const Index length = axes[3].size, rest = length % kShorts;
  const Index fmas = down.size * ((length + kShorts - 1) / kShorts) * kFmasOfCopy;
  walk<2>(static_cast<const Short*>(source), static_cast<Short*>(target), axes,
          [=](const Short* plane, Short* to_plane) {
            prefetch_ahead(prefetch, fmas);
            for (Index row = 0; row < down.size; ++row) {
              const Short* from = plane + row * down.from;
              Short* to = to_plane + row * down.to;
              Index i = 0;
              for (; i < length - rest; i += kShorts) move(from + i, to + i, kShorts);
              if (rest > 0) move(from + i, to + i, rest);
            }
          });
}

inline void move_rows(const void* source, void* target, const CopyAxis* axes, Traffic traffic) {
  for_each_vector(source, target, axes, traffic.prefetch,
                  [](const Short* from, Short* to, Index count) {
                    write_up_to(to, read_up_to<Shorts>(from, count), count);
                  });
}

inline void zero_rows(void* target, const CopyAxis* axes) {
  for_each_vector(target, target, axes, nullptr, [](const Short* /*from*/, Short* to, Index count) {
    write_up_to(to, Shorts{}, count);
  });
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
              const Halves firsts = __builtin_convertvector(pairs, Halves);
              if (count == kSumLanes) {
                write(to + i, firsts);
              } else {
                write_first(to + i, firsts, static_cast<int>(count * sizeof(Short)));
              }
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
