// The pooling kernels of one instruction set. kernels/pooling.h has the contract.
#include "cpu/kernels/pooling.h"

#include "cpu/kernels/simd/lanes.h"

namespace tileconv::cpu::TILECONV_TARGET {
namespace {

template <class T>
using Integers = decltype(Vector<T>{} < Vector<T>{});

template <class T>
TILECONV_INLINE Integers<T> splat_tap(Index tap) {
  return Integers<T>{} + static_cast<decltype(+Integers<T>{}[0])>(tap);
}

// A whole vector, even of few channels: see kSpareTapBytes.
template <class T, class Tap>
TILECONV_INLINE Integers<T> load_taps(const Tap* from) {
#if defined(TILECONV_AVX2)  // GCC would move the bytes one by one.
  if constexpr (sizeof(Tap) == 1 && sizeof(T) == sizeof(float))
    return __builtin_bit_cast(Integers<T>, _mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#elif defined(TILECONV_AVX512)
  if constexpr (sizeof(Tap) == 1 && sizeof(T) == sizeof(float))
    return __builtin_bit_cast(Integers<T>, _mm512_cvtepu8_epi32(read<__m128i>(from)));
#endif
  return __builtin_convertvector(read<Vector<Tap, kLanes<T>>>(from), Integers<T>);
}

template <class T, class Tap>
TILECONV_INLINE void store_taps(AllLanes<T> /*lanes*/, Tap* to, Integers<T> taps) {
#if defined(TILECONV_AVX2)
  if constexpr (sizeof(Tap) == 1 && sizeof(T) == sizeof(float)) {
    const auto words = __builtin_bit_cast(__m256i, taps);
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
  }
#endif
  write(to, __builtin_convertvector(taps, Vector<Tap, kLanes<T>>));
}

template <class T, class Tap>
TILECONV_INLINE void store_taps(FirstLanes<T> lanes, Tap* to, Integers<T> taps) {
  for (Index lane = 0; lane < lanes.count; ++lane) to[lane] = static_cast<Tap>(taps[lane]);
}

// A window jumps back and forth within its rows, which hides their order from the hardware.
template <int kVectors, class T>
TILECONV_INLINE void prefetch_further_on(const T* first) {
  constexpr Index kDistance = 2048 / sizeof(T);
  TILECONV_UNROLL
  for (Index at = 0; at < Index{kVectors} * kLanes<T>; at += kCacheLine / sizeof(T))
    prefetch(first, kDistance + at);
}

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
        prefetch_further_on<kCount>(source + at);
        TILECONV_UNROLL
        for (int v = 0; v < kCount; ++v) {
          const Vector<T> value = lanes.load(source + at + v * kLanes<T>);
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
    for (int v = 0; v < kCount; ++v) store_taps(lanes, to + v * kLanes<T>, taps[v]);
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
          const Vector<T> value = lanes.load(source + from->source + v * kLanes<T>);
          sums[v] += load_taps<T>(taps + from->taps + v * kLanes<T>) == tap ? value : Vector<T>{};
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
        if (!kGradient) prefetch_further_on<kCount>(source + at * row.source_stride);
        TILECONV_UNROLL
        for (int v = 0; v < kCount; ++v)
          of_row[v] += lanes.load(source + at * row.source_stride + v * kLanes<T>) * share;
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

template <class T, class Rule, int kCount>
TILECONV_INLINE void gather_vectors(const PoolRow& row, Index position, Index channel, auto lanes) {
  Vector<T> values[kCount] = {};
  Rule::gather(row, position, channel, lanes, values);
  T* const to = static_cast<T*>(row.result) + position * row.result_stride + channel;
  prefetch_further_on<kCount>(to);
  TILECONV_UNROLL
  for (int v = 0; v < kCount; ++v) lanes.store(to + v * kLanes<T>, values[v]);
}

// The last vectors of a position may overlap those before them, and write the same values again.
template <class T, class Rule, int kCount = Rule::kMostVectors>
void gather_row(const PoolRow& given) {
  constexpr Index kChannels = Index{kCount} * kLanes<T>;
  const PoolRow row = given;  // No store can change a copy.
  if constexpr (kCount == 0) {
    for (Index position = 0; position < row.positions; ++position)
      gather_vectors<T, Rule, 1>(row, position, 0, FirstLanes<T>{row.channels});
  } else {
    if (row.channels < kChannels) return gather_row<T, Rule, kCount / 2>(given);
    for (Index position = 0; position < row.positions; ++position) {
      for (Index channel = 0; channel < row.channels; channel += kChannels)
        gather_vectors<T, Rule, kCount>(row, position, smaller(channel, row.channels - kChannels),
                                        AllLanes<T>{});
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
TILECONV_INLINE void add_columns(const Stored* from, Index rows, Index stride, Index columns,
                                 double* sums) {
  Vector<T> chains[kCount] = {};
  for (Index row = 0; row < rows; ++row) {
    TILECONV_UNROLL
    for (int v = 0; v < kCount; ++v) {
      const Stored* const at = from + row * stride + v * kLanes<T>;
      chains[v] += kPartial ? load_first(at, columns) : load(at);
    }
  }
  T totals[kCount * kLanes<T>];
  __builtin_memcpy(totals, chains, sizeof(totals));
  for (Index i = 0; i < columns; ++i) sums[i] += totals[i];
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
      add_columns<T, kChains, false>(from + at, rows, stride, kRound, sums + at);
    for (; at + kLanes<T> <= columns; at += kLanes<T>)
      add_columns<T, 1, false>(from + at, rows, stride, kLanes<T>, sums + at);
    if (at < columns) add_columns<T, 1, true>(from + at, rows, stride, columns - at, sums + at);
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
