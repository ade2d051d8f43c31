// The strided copies that move data between tensors and tiles. T is the compute type.
//
// A run longer than a vector ends with a whole vector that overlaps the one before it, so only
// runs shorter than a vector need partial loads and stores.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd/convert.h"
#include "cpu/kernels/simd/interleave.h"
#include "cpu/kernels/simd/multiply.h"
#include "cpu/kernels/simd/transpose.h"

namespace tileconv::cpu::TILECONV_TARGET {

// Calls visit(from, to) at each position of the first kDepth axes.
template <int kDepth, class From, class To, class Visit>
TILECONV_INLINE void walk(const From* from, To* to, const CopyAxis* axes, Visit visit) {
  if constexpr (kDepth == 0) {
    visit(from, to);
  } else {
    const CopyAxis axis = *axes;
    for (Index i = 0; i < axis.size; ++i) {
      walk<kDepth - 1>(from + i * axis.from, to + i * axis.to, axes + 1, visit);
    }
  }
}

// Calls visit(offset) for vectors that cover a run of at least one vector.
template <class T, class Visit>
TILECONV_INLINE void cover(Index length, Visit visit) {
  const Index last = length - kLanes<T>;
  for (Index i = 0; i < last; i += kLanes<T>) visit(i);
  visit(last);
}

// How far into its vector an element lies.
template <class T, class To>
TILECONV_INLINE Index misalignment(const To* at) {
  return static_cast<Index>(reinterpret_cast<std::uintptr_t>(at) / sizeof(To) % kLanes<T>);
}

template <class T, class From, class To>
void copy_rows(const void* source, void* target, const CopyAxis* axes, Traffic traffic) {
  const Index length = axes[3].size;
  const auto each_row = [&](auto visit) {
    walk<2>(static_cast<const From*>(source), static_cast<To*>(target), axes,
            [&](const From* from, To* to) {
              prefetch_ahead(traffic.prefetch, axes[2].size * length / kLanes<T> * kFmasOfCopy);
              walk<1>(from, to, axes + 2, visit);
            });
  };
  if (length == kLanes<T>) {
    each_row([=](const From* from, To* to) { store_or_stream(to, load(from), traffic.streams); });
  } else if (length > kLanes<T>) {
    each_row([length](const From* from, To* to) {
      cover<T>(length, [=](Index i) { store(to + i, load(from + i)); });
    });
  } else {
    each_row(
        [length](const From* from, To* to) { store_first(to, load_first(from, length), length); });
  }
}

// Reads `height` runs of `width` elements, and writes `width` runs of `height`.
template <class T, bool kFullHeight, bool kFullWidth, class From, class To>
TILECONV_INLINE void transpose_square(const From* from, Index from_stride, To* to, Index to_stride,
                                      Index height, Index width, bool streams) {
  Vector<T> rows[kLanes<T>];
  TILECONV_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!kFullHeight && i >= height) {
      rows[i] = Vector<T>{};
    } else {
      rows[i] =
          kFullWidth ? load(from + i * from_stride) : load_first(from + i * from_stride, width);
    }
  }
  transpose(rows);
  if (streams) {
    TILECONV_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) stream(to + i * to_stride, rows[i]);
    return;
  }
  TILECONV_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!kFullWidth && i >= width) break;
    if constexpr (kFullHeight) {
      store(to + i * to_stride, rows[i]);
    } else {
      store_first(to + i * to_stride, rows[i], height);
    }
  }
}

template <class T, bool kFullHeight, bool kFullWidth, bool kStreams = false, class From, class To>
void transpose_squares(const From* source, To* target, const CopyAxis* axes, Traffic traffic) {
  const CopyAxis down = axes[2];
  const CopyAxis across = axes[3];
  const Index last_row = kFullHeight ? down.size - kLanes<T> : 0;
  const Index last_column = kFullWidth ? across.size - kLanes<T> : 0;
  walk<2>(source, target, axes, [=](const From* from, To* to) {
    // A streamed run goes on from its first whole line.
    for (Index row = kStreams ? -misalignment<T>(to) : 0; row < down.size; row += kLanes<T>) {
      const Index i = row < 0 ? 0 : smaller(row, last_row);
      for (Index column = 0; column < across.size; column += kLanes<T>) {
        const Index j = smaller(column, last_column);
        prefetch_ahead(traffic.prefetch, kLanes<T> * kFmasOfCopy);
        transpose_square<T, kFullHeight, kFullWidth>(from + i * down.from + j, down.from,
                                                     to + j * across.to + i, across.to, down.size,
                                                     across.size, kStreams && i == row);
      }
    }
  });
}

template <class T, class From, class To>
void copy_scattered(const void* source, void* target, const CopyAxis* axes, Traffic /*traffic*/) {
  const CopyAxis inner = axes[3];
  if (inner.from == 2 && inner.to == 1) {
    return walk<3>(static_cast<const From*>(source), static_cast<To*>(target), axes,
                   [inner](const From* from, To* to) { copy_even<T>(from, to, inner.size); });
  }
  walk<3>(static_cast<const From*>(source), static_cast<To*>(target), axes,
          [inner](const From* from, To* to) {
            if constexpr (sizeof(From) == sizeof(To)) {
#pragma GCC unroll 4
              for (Index i = 0; i < inner.size; ++i) to[i * inner.to] = from[i * inner.from];
            } else {
              // Conversions exist for vectors only, so a batch is gathered for them.
              constexpr Index kBatch = 64;
              for (Index first = 0; first < inner.size; first += kBatch) {
                const Index count = smaller(kBatch, inner.size - first);
                From gathered[kBatch];
                To converted[kBatch];
                store(gathered + (count - 1) / kLanes<T> * kLanes<T>, Vector<T>{});
                for (Index i = 0; i < count; ++i) gathered[i] = from[(first + i) * inner.from];
                for (Index i = 0; i < count; i += kLanes<T>)
                  store(converted + i, load(gathered + i));
                for (Index i = 0; i < count; ++i) to[(first + i) * inner.to] = converted[i];
              }
            }
          });
}

// False unless the shorter side has 2, 4 or 8 elements and no gaps.
template <class T, int kWays = 2, class From, class To>
bool try_interleave(const From* source, To* target, const CopyAxis* axes, Traffic traffic) {
  if constexpr (kWays >= kLanes<T>) {
    return false;
  } else {
    const CopyAxis down = axes[2];
    const CopyAxis across = axes[3];
    const Index fmas = down.size * across.size / kLanes<T> * kFmasOfCopy;
    if (across.size == kWays && down.from == kWays) {
      walk<2>(source, target, axes, [=](const From* from, To* to) {
        prefetch_ahead(traffic.prefetch, fmas);
        interleave<T, kWays, true>(from, to, across.to, down.size);
      });
    } else if (down.size == kWays && across.to == kWays) {
      walk<2>(source, target, axes, [=](const From* from, To* to) {
        prefetch_ahead(traffic.prefetch, fmas);
        interleave<T, kWays, false>(from, to, down.from, across.size);
      });
    } else {
      return try_interleave<T, 2 * kWays>(source, target, axes, traffic);
    }
    return true;
  }
}

template <class T, class From, class To>
void copy_transposed(const void* source, void* target, const CopyAxis* axes, Traffic traffic) {
  const auto* from = static_cast<const From*>(source);
  auto* to = static_cast<To*>(target);
  if (try_interleave<T>(from, to, axes, traffic)) return;
  const bool tall = axes[2].size >= kLanes<T>;
  const bool wide = axes[3].size >= kLanes<T>;
  if (kStreamsLines<To> && tall && wide && traffic.streams && axes[3].to % kLanes<T> == 0) {
    transpose_squares<T, true, true, kStreamsLines<To>>(from, to, axes, traffic);
  } else if (tall && wide) {
    transpose_squares<T, true, true>(from, to, axes, traffic);
  } else if (tall) {
    transpose_squares<T, true, false>(from, to, axes, traffic);
  } else if (wide) {
    transpose_squares<T, false, true>(from, to, axes, traffic);
  } else {
    transpose_squares<T, false, false>(from, to, axes, traffic);
  }
}

template <class T>
void zero(void* target, const CopyAxis* axes) {
  const Index length = axes[3].size;
  auto* first = static_cast<T*>(target);
  walk<3>(first, first, axes, [length](const T* /*from*/, T* to) {
    if (length < kLanes<T>) {
      store_first(to, Vector<T>{}, length);
    } else {
      cover<T>(length, [to](Index i) { store(to + i, Vector<T>{}); });
    }
  });
}

template <class T, class From, class To>
inline constexpr CopyKernels kCopyKernels = {copy_rows<T, From, To>, copy_transposed<T, From, To>,
                                             copy_scattered<T, From, To>};

}  // namespace tileconv::cpu::TILECONV_TARGET
