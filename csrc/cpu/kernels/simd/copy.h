// The strided copies that move data between tensors and tiles. T is the compute type.
//
// A run longer than a vector ends with a whole vector that overlaps the one before it, so only
// runs shorter than a vector need partial loads and stores.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd/convert.h"
#include "cpu/kernels/simd/interleave.h"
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

template <class T, class From, class To>
void copy_rows(const void* source, void* target, const CopyAxis* axes) {
  const auto each_row = [&](auto visit) {
    walk<3>(static_cast<const From*>(source), static_cast<To*>(target), axes, visit);
  };
  const Index length = axes[3].size;
  if (length == kLanes<T>) {
    each_row([](const From* from, To* to) { store(to, load(from)); });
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
                                      Index height, Index width) {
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

template <class T, bool kFullHeight, bool kFullWidth, class From, class To>
void transpose_squares(const From* source, To* target, const CopyAxis* axes) {
  const CopyAxis down = axes[2];
  const CopyAxis across = axes[3];
  const Index last_row = kFullHeight ? down.size - kLanes<T> : 0;
  const Index last_column = kFullWidth ? across.size - kLanes<T> : 0;
  walk<2>(source, target, axes, [=](const From* from, To* to) {
    for (Index row = 0; row < down.size; row += kLanes<T>) {
      const Index i = smaller(row, last_row);
      for (Index column = 0; column < across.size; column += kLanes<T>) {
        const Index j = smaller(column, last_column);
        transpose_square<T, kFullHeight, kFullWidth>(from + i * down.from + j, down.from,
                                                     to + j * across.to + i, across.to, down.size,
                                                     across.size);
      }
    }
  });
}

template <class T, class From, class To>
void copy_scattered(const void* source, void* target, const CopyAxis* axes) {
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
bool try_interleave(const From* source, To* target, const CopyAxis* axes) {
  if constexpr (kWays >= kLanes<T>) {
    return false;
  } else {
    const CopyAxis down = axes[2];
    const CopyAxis across = axes[3];
    if (across.size == kWays && down.from == kWays) {
      walk<2>(source, target, axes, [=](const From* from, To* to) {
        interleave<T, kWays, true>(from, to, across.to, down.size);
      });
    } else if (down.size == kWays && across.to == kWays) {
      walk<2>(source, target, axes, [=](const From* from, To* to) {
        interleave<T, kWays, false>(from, to, down.from, across.size);
      });
    } else {
      return try_interleave<T, 2 * kWays>(source, target, axes);
    }
    return true;
  }
}

template <class T, class From, class To>
void copy_transposed(const void* source, void* target, const CopyAxis* axes) {
  const auto* from = static_cast<const From*>(source);
  auto* to = static_cast<To*>(target);
  if (try_interleave<T>(from, to, axes)) return;
  const bool tall = axes[2].size >= kLanes<T>;
  const bool wide = axes[3].size >= kLanes<T>;
  if (tall && wide) {
    transpose_squares<T, true, true>(from, to, axes);
  } else if (tall) {
    transpose_squares<T, true, false>(from, to, axes);
  } else if (wide) {
    transpose_squares<T, false, true>(from, to, axes);
  } else {
    transpose_squares<T, false, false>(from, to, axes);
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
