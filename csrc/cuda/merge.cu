// Adds up the splits of a weight gradient, and writes it in w's layout and type.
#include "cuda/chunks.h"
#include "cuda/launch.h"

namespace tileconv::cuda {
namespace {

// `ways` threads share a result: each adds every ways-th split, and the first adds up their sums.
// Where results are many, a thread instead takes the same weight of several output channels.
template <class T>
struct Merge {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMaxSharedBytes = kThreads * sizeof(Sum<T>);
  // It leaves a sector's worth of neighbouring results to neighbouring lanes.
  static constexpr int kMaxWays = kThreads / 8;
  static constexpr int kSplitsPerWay = 4;
  static constexpr Index kMaxRowsPerThread = 16;
  // More threads would only repeat the work of finding their results.
  static constexpr Index kBusyThreads = kBusyBlocks * kThreads;

  struct Arguments {
    PartialSums sums;
    Index rows;
    int ways, rows_per_thread;  // One of them is 1.
    IntDivisor results_per_block;
    Divisor row_results;  // An output channel's weights, and then its bias.
    Divisor in_channels, out_channels;
    Divisor kernel[kAxes];
    WeightStrides strides;
    T* w;
    T* bias;
  };

  static TILECONV_DEVICE Sum<T> add_my_splits(const Arguments& arguments, const Sum<T>* part,
                                              Index left) {
    const Index step = arguments.ways * arguments.sums.split_pitch;
    Sum<T> sum = 0;
    TILECONV_NO_UNROLL
    for (; left > 0; left -= kSplitsPerWay * arguments.ways) {
      TILECONV_UNROLL
      for (int i = 0; i < kSplitsPerWay; ++i, part = advance(part, step)) {
        sum += load_global(part, i * arguments.ways < left);
      }
    }
    return sum;
  }

  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const PartialSums& sums = arguments.sums;
    const int per_block = arguments.results_per_block.value();
    int way = thread_index();
    Index row = block * per_block + arguments.results_per_block.take_digit(way);
    Index tap = arguments.row_results.take_digit(row);
    row *= arguments.rows_per_thread;
    const bool exists = row < arguments.rows;
    const bool is_bias = tap == arguments.row_results.value() - 1;
    const Index channel = arguments.in_channels.take_digit(tap);
    const Index column = is_bias ? sums.bias_column : tap * sums.tap_pitch + channel;

    const Sum<T>* part = advance(static_cast<const Sum<T>*>(sums.data),
                                 way * sums.split_pitch + row * sums.row_pitch + column);
    Sum<T> sum = add_my_splits(arguments, part, exists ? sums.splits - way : 0);
    auto* mine = reinterpret_cast<Sum<T>*>(shared_memory()) + thread_index();
    store_shared(mine, sum);
    barrier();
    if (way > 0 || !exists || (is_bias && !arguments.bias)) return;
    for (int other = 1; other < arguments.ways; ++other)
      sum += load_shared(mine + other * per_block);

    const WeightStrides& strides = arguments.strides;
    const Index end = std::min(arguments.rows, row + arguments.rows_per_thread);
    Index group = row;
    Index out = arguments.out_channels.take_digit(group);
    Index offset = group * strides.group + out * strides.out + channel * strides.in;
    TILECONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a)
      offset += arguments.kernel[a].take_digit(tap) * strides.tap[a];
    TILECONV_NO_UNROLL
    while (true) {
      store_global(is_bias ? arguments.bias + row : arguments.w + offset, narrow<T>(sum));
      if (++row == end) return;
      if (++out < arguments.out_channels.value()) {
        offset += strides.out;
      } else {
        offset += strides.group - (out - 1) * strides.out;
        out = 0;
      }
      part = advance(part, sums.row_pitch);
      sum = add_my_splits(arguments, part, sums.splits);
    }
  }
};

// Adds the other splits to the first, which frees their places for another round.
template <class S>
struct Fold {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMaxSharedBytes = 0;
  using Arguments = PartialSums;

  static TILECONV_DEVICE void run(const Arguments& sums, Index block) {
    const Index index = block * kThreads + thread_index();
    if (index >= sums.split_pitch) return;
    S* const total = static_cast<S*>(sums.data) + index;
    S sum = 0;
    for (Index split = 1; split < sums.splits; ++split) {
      sum += load_global(total + split * sums.split_pitch);
    }
    add_to_global(total, sum);
  }
};

}  // namespace

PartialSums sum_in_rounds(DType dtype, PartialSums sums, const Options& options,
                          const MakeSplits& make_splits) {
  const Index places = sums.places(options.most_sum_bytes);
  sums.data = options.allocate(sums.bytes(options.most_sum_bytes));
  make_splits(sums, 0, places);
  PartialSums held = sums;
  held.splits = places;
  for (Index first = places; first < sums.splits; first += places - 1) {
    visit_element_type(dtype, [&]<class T>(T) {
      using Kernel = Fold<Sum<T>>;
      launch<Kernel>(held, ceil_div(held.split_pitch, Kernel::kThreads), 0, options);
    });
    const Index count = std::min(places - 1, sums.splits - first);
    sums.first_split = first - 1;  // The total has taken that one's place.
    make_splits(sums, first, count);
    held.splits = count + 1;
  }
  return held;
}

void merge_partial_sums(const Problem& problem, const PartialSums& sums, void* w, void* bias,
                        const Options& options) {
  visit_element_type(problem.dtype, [&]<class T>(T) {
    using Kernel = Merge<T>;
    const Index row_results = problem.taps() * problem.in_channels + 1;
    const Index rows = problem.groups * problem.out_channels;
    const Index results = rows * row_results;
    const Index rows_per_thread =
        std::clamp<Index>(results / Kernel::kBusyThreads, 1, Kernel::kMaxRowsPerThread);
    int ways = 1;
    while (ways < Kernel::kMaxWays && ways * Kernel::kSplitsPerWay < sums.splits &&
           2 * results * ways <= Kernel::kBusyThreads) {
      ways *= 2;
    }
    const Extents kernel = problem.extents(&Axis::kernel);
    const typename Kernel::Arguments arguments{
        .sums = sums,
        .rows = rows,
        .ways = ways,
        .rows_per_thread = static_cast<int>(rows_per_thread),
        .results_per_block = IntDivisor(Kernel::kThreads / ways),
        .row_results = Divisor(row_results),
        .in_channels = Divisor(problem.in_channels),
        .out_channels = Divisor(problem.out_channels),
        .kernel = {Divisor(kernel[0]), Divisor(kernel[1]), Divisor(kernel[2])},
        .strides = problem.w,
        .w = static_cast<T*>(w),
        .bias = static_cast<T*>(bias)};
    launch<Kernel>(arguments,
                   ceil_div(ceil_div(rows, rows_per_thread) * row_results, Kernel::kThreads / ways),
                   Kernel::kMaxSharedBytes, options);
  });
}

}  // namespace tileconv::cuda
