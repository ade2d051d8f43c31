// Winograd's transforms, derived from the six points 0, +-a, +-b and infinity.
//
// Correlating m outputs with r taps is the adjoint of multiplying two polynomials with m and r
// coefficients. If m + r = 7, their product is fixed by its values at six points, so six
// multiplications do it. Outputs and weights are thus both "expanded" by evaluating them at the
// points and "contracted" by the adjoint, and the input by the adjoint of Lagrange interpolation.
// The same transforms serve the forward pass and the weight gradient, for r from 2 to 5.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd/convert.h"

namespace tileconv::cpu::TILECONV_TARGET {

// These and their powers are exact in binary, and give a smaller error than 1 and 2.
inline constexpr double kPointPairs[2] = {0.625, 1.5};

constexpr double power(double base, int exponent) {
  return exponent == 0 ? 1 : base * power(base, exponent - 1);
}
inline constexpr double kSquares[2] = {power(kPointPairs[0], 2), power(kPointPairs[1], 2)};

// The reciprocals of Lagrange's denominators. The weights take them, being transformed least often.
inline constexpr double kZeroScale = 1 / (kSquares[0] * kSquares[1]);
inline constexpr double kPairScales[2] = {1 / (2 * kSquares[0] * (kSquares[0] - kSquares[1])),
                                          1 / (2 * kSquares[1] * (kSquares[1] - kSquares[0]))};

template <class T>
TILECONV_INLINE Vector<T> times(double factor, Vector<T> value) {
  return factor == 1 ? value : value * static_cast<T>(factor);
}

template <class T>
TILECONV_INLINE Vector<T> add_times(Vector<T> sum, double factor, Vector<T> value) {
  return factor == 1 ? sum + value : fma(splat(static_cast<T>(factor)), value, sum);
}

// Each rule maps kIn vectors to kOut along one axis. Points come as 0, a, -a, b, -b, infinity.
template <class T>
struct InputRule {
  static constexpr int kIn = kSide, kOut = kSide;
  TILECONV_INLINE static void apply(const Vector<T>* in, Vector<T>* out) {
    constexpr double kSum = kSquares[0] + kSquares[1];
    constexpr double kProduct = kSquares[0] * kSquares[1];
    out[0] = add_times<T>(add_times<T>(in[4], -kSum, in[2]), kProduct, in[0]);
    out[5] = add_times<T>(add_times<T>(in[5], -kSum, in[3]), kProduct, in[1]);
    TILECONV_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      const Vector<T> even = add_times<T>(in[4], -kSquares[1 - pair], in[2]);
      const Vector<T> odd = add_times<T>(in[3], -kSquares[1 - pair], in[1]);
      out[1 + 2 * pair] = add_times<T>(even, kPointPairs[pair], odd);
      out[2 + 2 * pair] = add_times<T>(even, -kPointPairs[pair], odd);
    }
  }
};

template <bool kScaled>
constexpr double coefficient(int pair, int exponent) {
  return power(kPointPairs[pair], exponent) * (kScaled ? kPairScales[pair] : 1);
}

template <class T, int kCount, bool kScaled>
struct ExpandRule {
  static constexpr int kIn = kCount, kOut = kSide;
  TILECONV_INLINE static void apply(const Vector<T>* in, Vector<T>* out) {
    out[0] = times<T>(kScaled ? kZeroScale : 1, in[0]);
    out[5] = in[kCount - 1];
    TILECONV_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      Vector<T> parts[2];  // The even and the odd powers.
      TILECONV_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const double factor = coefficient<kScaled>(pair, i);
        parts[i % 2] = i < 2 ? times<T>(factor, in[i]) : add_times<T>(parts[i % 2], factor, in[i]);
      }
      out[1 + 2 * pair] = parts[0] + parts[1];
      out[2 + 2 * pair] = parts[0] - parts[1];
    }
  }
};

template <class T, int kCount, bool kScaled>
struct ContractRule {
  static constexpr int kIn = kSide, kOut = kCount;
  TILECONV_INLINE static void apply(const Vector<T>* in, Vector<T>* out) {
    const Vector<T> parts[2][2] = {{in[1] + in[2], in[1] - in[2]}, {in[3] + in[4], in[3] - in[4]}};
    TILECONV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const double factor = coefficient<kScaled>(0, i);
      Vector<T> sum = i == kCount - 1 ? add_times<T>(in[5], factor, parts[0][i % 2])
                                      : times<T>(factor, parts[0][i % 2]);
      if (i == 0) sum = add_times<T>(sum, kScaled ? kZeroScale : 1, in[0]);
      out[i] = add_times<T>(sum, coefficient<kScaled>(1, i), parts[1][i % 2]);
    }
  }
};

// Applies a rule down the columns of a square, then along some rows of the result. The compiler
// drops what only the other rows need.
template <class T, class Rule, int kFirst, int kCount, class Put>
TILECONV_INLINE void transform_rows(const T* from, Index from_row, Index from_column, T* to,
                                    Index to_row, Index to_column, Put put) {
  Vector<T> halfway[kCount][Rule::kIn];
  TILECONV_UNROLL
  for (int j = 0; j < Rule::kIn; ++j, from = pinned(from + from_column)) {
    Vector<T> in[Rule::kIn];
    Vector<T> out[Rule::kOut];
    TILECONV_UNROLL
    for (int i = 0; i < Rule::kIn; ++i) in[i] = loaded_once<2>(load(from + i * from_row));
    Rule::apply(in, out);
    TILECONV_UNROLL
    for (int i = 0; i < kCount; ++i) halfway[i][j] = out[kFirst + i];
  }
  to = pinned(to + kFirst * to_row);
  TILECONV_UNROLL
  for (int i = 0; i < kCount; ++i, to = pinned(to + to_row)) {
    Vector<T> out[Rule::kOut];
    Rule::apply(halfway[i], out);
    TILECONV_UNROLL
    for (int j = 0; j < Rule::kOut; ++j) put(to + j * to_column, out[j]);
  }
}

// In two halves where the registers can't hold the whole: loading twice is cheaper than spilling.
template <class T, class Rule, class Put>
TILECONV_INLINE void transform_square(const T* from, Index from_row, Index from_column, T* to,
                                      Index to_row, Index to_column, Put put) {
  if constexpr (Rule::kOut == kSide && Rule::kIn * Rule::kOut > kVectorRegisters * 3 / 4) {
    transform_rows<T, Rule, 0, 3>(from, from_row, from_column, to, to_row, to_column, put);
    transform_rows<T, Rule, 3, 3>(from, from_row, from_column, to, to_row, to_column, put);
  } else {
    transform_rows<T, Rule, 0, Rule::kOut>(from, from_row, from_column, to, to_row, to_column, put);
  }
}

template <class T>
TILECONV_INLINE T* locate(const TransformSide& side, Index block, Index item) {
  return static_cast<T*>(side.data) + block * side.block_stride + item * side.item_stride;
}

// A square that reaches beyond its tensor is transformed from a copy, or into one.
template <class T, int kSize>
struct Border {
  TILECONV_INLINE Border(const Transform& t, Index block)
      : t(t), begin(t.column_begin - block * t.advance), end(t.column_end - block * t.advance) {
    crossed = t.row_begin > 0 || t.row_end < kSize || begin > 0 || end < kSize;
    row_stride = crossed ? kSize * kLanes<T> : t.row_stride;
    column_stride = crossed ? kLanes<T> : t.column_stride;
  }

  // Calls visit(in the copy, in the square) for the vectors that lie inside.
  template <class Visit>
  TILECONV_INLINE void for_each_inside(T* copy, T* square, Visit visit) const {
    for (Index i = t.row_begin < 0 ? 0 : t.row_begin; i < smaller(t.row_end, kSize); ++i) {
      TILECONV_UNROLL
      for (Index j = 0; j < kSize; ++j) {
        if (j < begin || j >= end) continue;
        visit(copy + (i * kSize + j) * kLanes<T>, square + i * t.row_stride + j * t.column_stride);
      }
    }
  }

  const Transform& t;
  Index begin, end, row_stride, column_stride;
  bool crossed;
};

template <class T, class Rule>
void expand(const Transform& transform) {
  const Transform t = transform;  // Stores could alias the original.
  alignas(kVectorBytes) T copy[Rule::kIn * Rule::kIn * kLanes<T>];
  for (Index block = 0; block < t.blocks; ++block) {
    const Border<T, Rule::kIn> border(t, block);
    if (border.crossed) {
      TILECONV_UNROLL
      for (int i = 0; i < Rule::kIn * Rule::kIn; ++i)
        store(pinned(copy) + i * kLanes<T>, Vector<T>{});
    }
    for (Index item = 0; item < t.items; ++item) {
      T* square = locate<T>(t.squares, block, item);
      if (border.crossed) {
        border.for_each_inside(copy, square, [](T* to, T* from) { store(to, load(from)); });
        square = copy;
      }
      transform_square<T, Rule>(square, border.row_stride, border.column_stride,
                                locate<T>(t.points, block, item), kSide * t.point_stride,
                                t.point_stride, [](T* to, Vector<T> value) { store(to, value); });
    }
  }
}

template <class T, class Rule, bool kAdd, bool kStreams = false>
bool contract_squares(const Transform& transform) {
  const Transform t = transform;
  alignas(kVectorBytes) T copy[Rule::kOut * Rule::kOut * kLanes<T>];
  Vector<T> total{};  // Finite only if all its terms are, and the start is added afterwards.
  for (Index block = 0; block < t.blocks; ++block) {
    const Border<T, Rule::kOut> border(t, block);
    const bool crossed = !kAdd && border.crossed;  // Only sums of weights are added to.
    for (Index item = 0; item < t.items; ++item) {
      const Vector<T> bias =
          t.start == Start::column_bias ? load(locate<T>(t.bias, block, item)) : Vector<T>{};
      T* const square = locate<T>(t.squares, block, item);
      Vector<T> square_total{};
      transform_square<T, Rule>(locate<T>(t.points, block, item), kSide * t.point_stride,
                                t.point_stride, crossed ? copy : square, border.row_stride,
                                border.column_stride, [&](T* to, Vector<T> value) {
                                  square_total += value;
                                  store_or_stream(to, value + (kAdd ? load(to) : bias),
                                                  kStreams && !crossed);
                                });
      if (crossed)
        border.for_each_inside(copy, square,
                               [](T* from, T* to) { store_or_stream(to, load(from), kStreams); });
      // Times zero, so that overflow can't depend on which squares share a call.
      total += square_total * T{0};
    }
  }
  return sum_of_lanes<T>(total) == 0;
}

template <class T, class Rule>
bool contract(const Transform& transform) {
  if (kStreamsLines<T> && transform.streams)
    return contract_squares<T, Rule, false, kStreamsLines<T>>(transform);
  return transform.start == Start::previous ? contract_squares<T, Rule, true>(transform)
                                            : contract_squares<T, Rule, false>(transform);
}

template <class Mask>
TILECONV_INLINE bool any_lane(Mask mask) {
#if defined(TILECONV_AVX512)
  const auto words = __builtin_bit_cast(__m512i, mask);
  return _mm512_test_epi32_mask(words, words) != 0;
#else
  const auto words = __builtin_bit_cast(Vector<std::uint64_t>, mask);
  std::uint64_t any = 0;
  TILECONV_UNROLL
  for (int i = 0; i < kLanes<std::uint64_t>; ++i) any |= words[i];
  return any != 0;
#endif
}

template <class T>
void mark_equal(const void* first, Index count, Index distance, Index blocks, Index block_stride,
                std::uint8_t* marks, std::uint8_t bit) {
  for (Index position = 0; position < count; ++position) {
    const T* at = static_cast<const T*>(first) + position * kLanes<T>;
    Index left = blocks;
    for (; left > 0; --left, at += block_stride) {
      if (any_lane(load(at) != (distance == 0 ? Vector<T>{} : load(at + distance)))) break;
    }
    if (left == 0) marks[position] |= bit;
  }
}

template <class T, int kCount, bool kScaled>
inline constexpr TransformKernels kTransformKernels = {
    expand<T, ExpandRule<T, kCount, kScaled>>, contract<T, ContractRule<T, kCount, kScaled>>};

}  // namespace tileconv::cpu::TILECONV_TARGET
