// The pooling kernels of one instruction set. kernels/pooling.h has the contract.
#include "cpu/kernels/pooling.h"

#include "cpu/kernels/simd/convert.h"

namespace tileconv::cpu::TILECONV_TARGET {
namespace {

template <class T>
using Integers = decltype(Vector<T>{} < Vector<T>{});

template <class T>
TILECONV_INLINE Integers<T> splat_tap(Index tap) {
  return Integers<T>{} + static_cast<decltype(+Integers<T>{}[0])>(tap);
}

// The lanes of a vector that hold channels: all of them, or the first few.
template <class T, bool kPartial>
struct Lanes {
  Index count;

  template <class Stored>
  TILECONV_INLINE Vector<T> get(const Stored* from) const {
    return kPartial ? load_first(from, count) : load(from);
  }
  TILECONV_INLINE void put(T* to, Vector<T> value) const {
    kPartial ? store_first(to, value, count) : store(to, value);
  }

  template <class Tap>
  TILECONV_INLINE Integers<T> get_taps(const Tap* from) const {
#if defined(TILECONV_AVX2)  // GCC would move the bytes one by one.
    if constexpr (!kPartial && sizeof(Tap) == 1 && sizeof(T) == sizeof(float))
      return __builtin_bit_cast(Integers<T>, _mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#elif defined(TILECONV_AVX512)
    if constexpr (!kPartial && sizeof(Tap) == 1 && sizeof(T) == sizeof(float))
      return __builtin_bit_cast(Integers<T>, _mm512_cvtepu8_epi32(read<__m128i>(from)));
#endif
    Vector<Tap, kLanes<T>> taps{};
    __builtin_memcpy(&taps, from, kPartial ? count * sizeof(Tap) : sizeof(taps));
    return __builtin_convertvector(taps, Integers<T>);
  }
  template <class Tap>
  TILECONV_INLINE void put_taps(Tap* to, Integers<T> value) const {
#if defined(TILECONV_AVX2)
    if constexpr (!kPartial && sizeof(Tap) == 1 && sizeof(T) == sizeof(float)) {
      const auto words = __builtin_bit_cast(__m256i, value);
      const __m128i halves =
          _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
      return _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
    }
#endif
    const auto taps = __builtin_convertvector(value, Vector<Tap, kLanes<T>>);
    __builtin_memcpy(to, &taps, kPartial ? count * sizeof(Tap) : sizeof(taps));
  }
};

// Each rule makes kCount vectors of one position of the result, from `channel` on.
template <class T, class Tap>
struct Maximum {
  static constexpr int kMostVectors = 4;

  template <int kCount>
  TILECONV_INLINE static void gather(const PoolRow& row, Index position, Index channel, auto lanes,
                                     Vector<T> (&best)[kCount]) {
    const Window window = row.windows[position];
    Integers<T> taps[kCount];
    TILECONV_UNROLL
    for (int v = 0; v < kCount; ++v) {
      best[v] = splat(static_cast<T>(-__builtin_inf()));
      taps[v] = splat_tap<T>(window.tap + (row.rows != row.rows_end ? row.rows->tap : 0));
    }
    const T* const source = static_cast<const T*>(row.source) + channel;
    for (const SourceRow* from = row.rows; from != row.rows_end; ++from) {
      Index at = from->source + window.first * row.source_stride;
      Integers<T> tap = splat_tap<T>(from->tap + window.tap);
      for (Index i = 0; i < window.count; ++i, at += row.step * row.source_stride, tap += 1) {
        TILECONV_UNROLL
        for (int v = 0; v < kCount; ++v) {
          const Vector<T> value = lanes.get(source + at + v * kLanes<T>);
          // NOLINTNEXTLINE(misc-redundant-expression): true of NaN.
          const Integers<T> wins = (value > best[v]) | (value != value);
          best[v] = wins < 0 ? value : best[v];
          taps[v] = wins < 0 ? tap : taps[v];
        }
      }
    }
    if (row.taps == nullptr) return;
    Tap* const to = static_cast<Tap*>(row.taps) + position * row.channels + channel;
    TILECONV_UNROLL
    for (int v = 0; v < kCount; ++v) lanes.put_taps(to + v * kLanes<T>, taps[v]);
  }
};

template <class T, class Tap>
struct MaximumGradient {
  static constexpr int kMostVectors = 8;

  template <int kCount>
  TILECONV_INLINE static void gather(const PoolRow& row, Index position, Index channel, auto lanes,
                                     Vector<T> (&sums)[kCount]) {
    const Window window = row.windows[position];
    for (Index i = 0; i < window.count; ++i) {
      const Index output = window.first + i * row.step;
      const T* source = static_cast<const T*>(row.source) + output * row.source_stride + channel;
      const Tap* taps = static_cast<const Tap*>(row.taps) + output * row.channels + channel;
      for (const SourceRow* from = row.rows; from != row.rows_end; ++from) {
        const Integers<T> tap = splat_tap<T>(from->tap + window.tap + i * row.tap_step);
        TILECONV_UNROLL
        for (int v = 0; v < kCount; ++v) {
          const Vector<T> value = lanes.get(source + from->source + v * kLanes<T>);
          sums[v] += lanes.get_taps(taps + from->taps + v * kLanes<T>) == tap ? value : Vector<T>{};
        }
      }
    }
  }
};

template <class T, bool kGradient>
struct Average {
  static constexpr int kMostVectors = 4;

  template <int kCount>
  TILECONV_INLINE static void gather(const PoolRow& row, Index position, Index channel, auto lanes,
                                     Vector<T> (&sums)[kCount]) {
    const Window window = row.windows[position];
    for (const SourceRow* from = row.rows; from != row.rows_end; ++from) {
      const T* const source = static_cast<const T*>(row.source) + from->source + channel;
      Vector<T> of_row[kCount] = {};  // Rounding errors grow with the length of a sum.
      for (Index at = window.first; at < window.first + window.count; ++at) {
        const T share = kGradient ? static_cast<T>(from->share * row.factors[at]) : 1;
        TILECONV_UNROLL
        for (int v = 0; v < kCount; ++v)
          of_row[v] += lanes.get(source + at * row.source_stride + v * kLanes<T>) * share;
      }
      TILECONV_UNROLL
      for (int v = 0; v < kCount; ++v) sums[v] += of_row[v];
    }
    if constexpr (!kGradient) {
      TILECONV_UNROLL
      for (int v = 0; v < kCount; ++v)
        sums[v] /= static_cast<T>(row.divisor * row.factors[position]);
    }
  }
};

template <class T, class Rule, int kCount, bool kPartial = false>
TILECONV_INLINE void gather_vectors(const PoolRow& row, Index position, Index channel) {
  const Lanes<T, kPartial> lanes{row.channels};
  Vector<T> values[kCount] = {};
  Rule::gather(row, position, channel, lanes, values);
  T* const to = static_cast<T*>(row.result) + position * row.result_stride + channel;
  TILECONV_UNROLL
  for (int v = 0; v < kCount; ++v) lanes.put(to + v * kLanes<T>, values[v]);
}

// The last vectors of a position may overlap those before them, and write the same values again.
template <class T, class Rule, int kCount = Rule::kMostVectors>
void gather_row(const PoolRow& given) {
  constexpr Index kChannels = Index{kCount} * kLanes<T>;
  const PoolRow row = given;  // No store can change a copy.
  if constexpr (kCount == 0) {
    for (Index position = 0; position < row.positions; ++position)
      gather_vectors<T, Rule, 1, true>(row, position, 0);
  } else {
    if (row.channels < kChannels) return gather_row<T, Rule, kCount / 2>(given);
    for (Index position = 0; position < row.positions; ++position) {
      for (Index channel = 0; channel < row.channels; channel += kChannels)
        gather_vectors<T, Rule, kCount>(row, position, smaller(channel, row.channels - kChannels));
    }
  }
}

constexpr int kChains = 4;       // Hide the latency of an addition.
constexpr Index kRunTerms = 16;  // What a chain adds before its total moves to float64.

template <class T, class Stored>
void sum_each_row(const Summands& summands, double* sums) {
  constexpr Index kRound = Index{kChains} * kLanes<T>;
  for (Index row = 0; row < summands.rows; ++row) {
    const Stored* const from =
        static_cast<const Stored*>(summands.first) + row * summands.row_stride;
    double sum = 0;
    for (Index at = 0; at < summands.columns;) {
      const Index end = smaller(summands.columns, at + kRunTerms * kRound);
      Vector<T> chains[kChains] = {};
      for (; at + kRound <= end; at += kRound) {
        TILECONV_UNROLL
        for (int i = 0; i < kChains; ++i) chains[i] += load(from + at + i * kLanes<T>);
      }
      for (; at + kLanes<T> <= end; at += kLanes<T>) chains[0] += load(from + at);
      if (at < end) chains[1] += load_first(from + at, end - at);
      sum += sum_of_lanes<T>((chains[0] + chains[1]) + (chains[2] + chains[3]));
      at = end;
    }
    sums[row] = sum;
  }
}

template <class T, int kCount, bool kPartial, class Stored>
TILECONV_INLINE void add_columns(const Stored* from, Index rows, Index stride,
                                 Lanes<T, kPartial> lanes, double* sums) {
  Vector<T> chains[kCount] = {};
  for (Index row = 0; row < rows; ++row) {
    TILECONV_UNROLL
    for (int v = 0; v < kCount; ++v) chains[v] += lanes.get(from + row * stride + v * kLanes<T>);
  }
  T totals[kCount * kLanes<T>];
  __builtin_memcpy(totals, chains, sizeof(totals));
  for (Index i = 0; i < (kPartial ? lanes.count : kCount * kLanes<T>); ++i) sums[i] += totals[i];
}

template <class T, class Stored>
void sum_each_column(const Summands& summands, double* sums) {
  constexpr Index kRound = Index{kChains} * kLanes<T>;
  const Index columns = summands.columns, stride = summands.row_stride;
  for (Index at = 0; at < columns; ++at) sums[at] = 0;
  for (Index row = 0; row < summands.rows; row += kRunTerms) {
    const Stored* const from = static_cast<const Stored*>(summands.first) + row * stride;
    const Index rows = smaller(kRunTerms, summands.rows - row);
    Index at = 0;
    for (; at + kRound <= columns; at += kRound)
      add_columns<T, kChains, false>(from + at, rows, stride, {}, sums + at);
    for (; at + kLanes<T> <= columns; at += kLanes<T>)
      add_columns<T, 1, false>(from + at, rows, stride, {}, sums + at);
    if (at < columns) add_columns<T, 1, true>(from + at, rows, stride, {columns - at}, sums + at);
  }
}

template <class T, class Stored>
constexpr void add_format(PoolKernels& kernels, DType dtype) {
  kernels.sum_each_row[static_cast<int>(dtype)] = sum_each_row<T, Stored>;
  kernels.sum_each_column[static_cast<int>(dtype)] = sum_each_column<T, Stored>;
}

template <class T>
constexpr PoolKernels make_kernels(DType dtype) {
  PoolKernels kernels{
      .maximum = {gather_row<T, Maximum<T, std::uint8_t>>, gather_row<T, Maximum<T, std::int32_t>>},
      .maximum_gradient = {gather_row<T, MaximumGradient<T, std::uint8_t>>,
                           gather_row<T, MaximumGradient<T, std::int32_t>>},
      .average = gather_row<T, Average<T, false>>,
      .average_gradient = gather_row<T, Average<T, true>>};
  add_format<T, T>(kernels, dtype);
  if constexpr (sizeof(T) == sizeof(float)) {
    add_format<T, BFloat16>(kernels, DType::bfloat16);
    add_format<T, Float16>(kernels, DType::float16);
  }
  return kernels;
}

}  // namespace

extern const PoolKernels kFloatPools, kDoublePools;
constinit const PoolKernels kFloatPools = make_kernels<float>(DType::float32),
                            kDoublePools = make_kernels<double>(DType::float64);

}  // namespace tileconv::cpu::TILECONV_TARGET
