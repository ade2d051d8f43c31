// One test for each primitive of device.h. They run in the emulator and on a GPU alike, so the
// first GPU to run them tells whether the emulator has read the manuals right.
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "check.h"
#include "numbers.h"
#include "small_kernel.h"

namespace tileconv::test {
namespace {

using namespace cuda;

template <class T>
std::vector<T> counting(std::size_t count, T first = 0) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

struct WritesItsIndex : SmallKernel<int, int, 96> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const int index = static_cast<int>(block * kThreads + thread_index());
    store_global(arguments.out + index, index);
  }
};

TEST(a_launch_runs_each_thread_of_each_block) {
  CHECK(run_kernel<WritesItsIndex>({}, 5 * 96, 5) == counting<int>(5 * 96));
}

struct AddsInPlace : SmallKernel<float, float, 96> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index) {
    store_global(arguments.out + thread_index(), 5.0F);
    add_to_global(arguments.out + thread_index(), load_global(arguments.in + thread_index()));
  }
};

TEST(an_addition_to_global_memory_keeps_what_was_there) {
  CHECK(run_kernel<AddsInPlace>(counting<float>(96), 96) == counting<float>(96, 5));
}

// Each thread takes the value of one in another warp, from the far end of shared memory.
template <class T, int kBytes>
struct Reverses : SmallKernel<T, T, 128, kBytes> {
  static TILECONV_DEVICE void run(const typename Reverses::Arguments& arguments, Index) {
    T* const last = Reverses::template shared<T>() + kBytes / sizeof(T) - 1;
    const unsigned thread = thread_index();
    store_shared(last - thread, load_global(arguments.in + thread));
    barrier();
    store_global(arguments.out + thread, load_shared(last - (127 - thread)));
  }
};

template <int kWords, int kBytes>
void check_reversal() {
  using Words = Pack<std::uint16_t, kWords>;
  std::vector<Words> in(128);
  for (int i = 0; i < 128 * kWords; ++i) in[i / kWords].at[i % kWords] = i;
  const std::vector<Words> out = run_kernel<Reverses<Words, kBytes>>(in, 128);
  for (int i = 0; i < 128 * kWords; ++i) CHECK(out[127 - i / kWords].at[i % kWords] == i);
}

TEST(accesses_of_each_width_cross_a_barrier) {
  check_reversal<1, 2048>();
  check_reversal<2, 2048>();
  check_reversal<4, 2048>();
  check_reversal<8, 2048>();
}

TEST(a_block_can_have_64_kb_of_shared_memory) { check_reversal<8, 64 * 1024>(); }

struct SkipsOddThreads : SmallKernel<int, int, 32> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index) {
    const unsigned thread = thread_index();
    const bool even = thread % 2 == 0;
    store_global(arguments.out + thread, 1 + load_global(even ? arguments.in : nullptr, even));
    store_global(even ? arguments.out + kThreads + thread : nullptr, 9, even);
  }
};

TEST(an_access_that_is_not_valid_touches_nothing) {
  const std::vector<int> out = run_kernel<SkipsOddThreads>({6}, 64);
  for (int i = 0; i < 32; ++i) {
    CHECK(out[i] == (i % 2 == 0 ? 7 : 1));
    CHECK(out[32 + i] == (i % 2 == 0 ? 9 : 0));
  }
}

// Three groups: a chunk for each thread, nothing, and a chunk for every other thread.
struct CopiesInGroups : SmallKernel<float, Chunk<float>, 64, 128 * kChunkBytes> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index) {
    Chunk<float>* const tile = shared<Chunk<float>>();
    const unsigned thread = thread_index();
    store_shared(tile + 64 + thread, {{-1, -1, -1, -1}});
    barrier();
    copy_async(tile + thread, arguments.in + 4 * thread, true);
    commit_copies();
    commit_copies();
    copy_async(tile + 64 + thread, arguments.in + 4 * (64 + thread), thread % 2 == 0);
    commit_copies();
    wait_copies<2>();
    barrier();
    store_global(arguments.out + 63 - thread, load_shared(tile + 63 - thread));
    wait_copies<0>();
    barrier();
    store_global(arguments.out + 127 - thread, load_shared(tile + 127 - thread));
  }
};

TEST(copies_land_by_groups_and_write_zeros_where_not_valid) {
  const auto out = run_kernel<CopiesInGroups>(counting<float>(512, 1), 128);
  for (int i = 0; i < 512; ++i) {
    const int chunk = i / 4;
    CHECK(out[chunk].at[i % 4] == (chunk >= 64 && chunk % 2 == 1 ? 0 : i + 1));
  }
}

// The odd threads copy nothing, from an address that isn't valid.
template <int kCount>
struct CopiesPieces : SmallKernel<std::uint16_t, Pack<std::uint16_t, kCount>, 64, 1024> {
  static TILECONV_DEVICE void run(const typename CopiesPieces::Arguments& arguments, Index) {
    auto* const tile = pinned_shared(CopiesPieces::template shared<Pack<std::uint16_t, kCount>>());
    const unsigned thread = pinned(thread_index());
    const bool even = thread % 2 == 0;
    store_shared(tile + thread, {{9}});
    barrier();
    copy_async(tile + thread, pinned(even ? arguments.in + kCount * thread : nullptr), even);
    commit_copies();
    wait_copies<0>();
    barrier();
    store_global(arguments.out + 63 - thread, load_shared(tile + 63 - thread));
  }
};

template <int kCount>
void check_pieces() {
  const auto out = run_kernel<CopiesPieces<kCount>>(counting<std::uint16_t>(64 * kCount, 1), 64);
  for (int i = 0; i < 64 * kCount; ++i) {
    CHECK(out[i / kCount].at[i % kCount] == (i / kCount % 2 == 0 ? i + 1 : 0));
  }
}

TEST(copies_of_each_width_go_through_pinned_addresses) {
  check_pieces<1>();
  check_pieces<2>();
  check_pieces<4>();
  check_pieces<8>();
}

using Registers = Pack<std::uint32_t, 4>;

template <bool kTransposed>
struct LoadsMatrices : SmallKernel<std::uint16_t, Registers, 32, 32 * kChunkBytes> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index) {
    using Row = Chunk<std::uint16_t>;
    const unsigned lane = thread_index();
    // The rows lie out of order, since each lane gives an address of its own.
    Row* const row = shared<Row>() + lane * 5 % 32;
    store_shared(row, load_global(reinterpret_cast<const Row*>(arguments.in) + lane));
    barrier();
    Registers registers;
    load_matrices<kTransposed>(registers.at, row);
    store_global(arguments.out + lane, registers);
  }
};

TEST(ldmatrix_gives_each_lane_a_pair_from_a_row_or_a_column) {
  const auto matrices = counting<std::uint16_t>(4 * 64);
  const auto plain = run_kernel<LoadsMatrices<false>>(matrices, 32);
  const auto transposed = run_kernel<LoadsMatrices<true>>(matrices, 32);
  for (unsigned lane = 0; lane < 32; ++lane) {
    for (unsigned m = 0; m < 4; ++m) {
      const unsigned along_row = 64 * m + 8 * (lane / 4) + 2 * (lane % 4);
      const unsigned down_column = 64 * m + 16 * (lane % 4) + lane / 4;
      CHECK(plain[lane].at[m] == (along_row | (along_row + 1) << 16));
      CHECK(transposed[lane].at[m] == (down_column | (down_column + 8) << 16));
    }
  }
}

// `in` has 16 rows of A and then 8 columns of B, of two chunks each. `out` is C, by rows.
template <class T>
struct Multiplies : SmallKernel<T, float, 32> {
  static TILECONV_DEVICE void run(const typename Multiplies::Arguments& arguments, Index) {
    const unsigned g = thread_index() / 4;
    const unsigned t = thread_index() % 4;
    const auto word = [&](unsigned line, unsigned chunk) {
      return load_global(reinterpret_cast<const std::uint32_t*>(arguments.in) + 8 * line +
                         4 * chunk + t);
    };
    const std::uint32_t a[4] = {word(g, 0), word(g + 8, 0), word(g, 1), word(g + 8, 1)};
    float c[4] = {1000, 1000, 1000, 1000};
    multiply_matrices<T>(c, a, word(16 + g, 0), word(16 + g, 1));
    TILECONV_UNROLL
    for (int i = 0; i < 4; ++i) {
      store_global(arguments.out + 8 * (g + i / 2 * 8) + 2 * t + i % 2, c[i]);
    }
  }
};

template <class T>
void check_product() {
  constexpr int kLength = 2 * kChunkSize<T>;
  std::mt19937 random(1);
  std::vector<T> lines(24 * kLength);
  for (T& value : lines) value = encode<T>(static_cast<float>(random() % 255) - 127);
  const std::vector<float> c = run_kernel<Multiplies<T>>(lines, 16 * 8);
  for (int i = 0; i < 16 * 8; ++i) {
    float expected = 1000;
    for (int k = 0; k < kLength; ++k) {
      expected += decode(lines[i / 8 * kLength + k]) * decode(lines[(16 + i % 8) * kLength + k]);
    }
    CHECK(c[i] == expected);
  }
}

TEST(mma_adds_a_matrix_product_in_float32) {
  check_product<Float16>();
  if (architectures().front() < 80) return;
  check_product<BFloat16>();
  check_product<float>();
}

struct RoundsToTf32 : SmallKernel<std::uint32_t, std::uint32_t, 32> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const std::uint32_t rounded = round_to_tf32(load_global(arguments.in + block));
    store_global(arguments.out + block, rounded, thread_index() == 0);
  }
};

TEST(tf32_rounds_to_nearest_and_keeps_what_is_not_finite) {
  if (architectures().front() < 80) return;
  const auto out = run_kernel<RoundsToTf32>(
      {0x3f800fff, 0x3f801000, 0xbf801000, 0x3fffffff, 0xff800000, 0x7fffffff, 0x7fc00000}, 7, 7);
  // Tensor cores read the upper 19 bits alone.
  const auto seen = [&](int i) { return std::bit_cast<float>(out[i] & 0xffffe000U); };
  CHECK(seen(0) == 1 && seen(1) == 1 + 0x1p-10F && seen(2) == -1 - 0x1p-10F && seen(3) == 2);
  CHECK(seen(4) == -std::numeric_limits<float>::infinity());
  CHECK(std::isnan(seen(5)) && std::isnan(seen(6)));
}

template <class T>
struct RoundsAndWidens : SmallKernel<float, float, 32> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const float result = widen(narrow<T>(load_global(arguments.in + block)));
    store_global(arguments.out + block, result, thread_index() == 0);
  }
};

// `step` follows 1, and `least` and `most` are the ends of the type's range.
template <class T>
void check_rounding(float step, float least, float most) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const std::vector<std::pair<float, float>> cases = {{1 + step, 1 + step},
                                                      {1 + step / 2, 1},
                                                      {-1 - step * 1.5F, -1 - step * 2},
                                                      {1 + step * 0.51F, 1 + step},
                                                      {least, least},
                                                      {least / 2, 0},
                                                      {least * 1.5F, least * 2},
                                                      {0, 0},
                                                      {most, most},
                                                      {most * (1 + step * 0.4F), kInfinity},
                                                      {-kInfinity, -kInfinity}};
  std::vector<float> in;
  for (const auto& [given, rounded] : cases) in.push_back(given);
  in.push_back(std::numeric_limits<float>::quiet_NaN());
  const std::vector<float> out = run_kernel<RoundsAndWidens<T>>(in, in.size(), std::ssize(in));
  for (std::size_t i = 0; i < cases.size(); ++i) CHECK(out[i] == cases[i].second);
  CHECK(std::isnan(out.back()));
}

TEST(half_types_round_to_nearest_even_and_widen_exactly) {
  check_rounding<Float16>(0x1p-10F, 0x1p-24F, 65504);
  check_rounding<BFloat16>(0x1p-7F, 0x1p-133F, 0x1.fep127F);
}

// Widens a word of halves, and narrows thrice the first and a fifth of the second.
template <class T>
struct ScalesAWord : SmallKernel<T, T, 32> {
  static TILECONV_DEVICE void run(const typename ScalesAWord::Arguments& arguments, Index) {
    float values[2];
    widen_word<T>(
        load_global(reinterpret_cast<const std::uint32_t*>(arguments.in) + thread_index()), values);
    values[0] *= 3;
    values[1] *= 0.2F;
    store_global(reinterpret_cast<std::uint32_t*>(arguments.out) + thread_index(),
                 narrow_word<T>(values));
  }
};

template <class T>
void check_words() {
  std::vector<T> in;
  for (int i = 0; i < 64; ++i) in.push_back(encode<T>(static_cast<float>(i - 30) / 7));
  const std::vector<T> out = run_kernel<ScalesAWord<T>>(in, 64);
  for (int i = 0; i < 64; ++i) {
    CHECK(out[i].bits == encode<T>(decode(in[i]) * (i % 2 == 0 ? 3 : 0.2F)).bits);
  }
}

TEST(a_word_holds_two_halves_in_the_order_of_memory) {
  check_words<Float16>();
  check_words<BFloat16>();
}

struct Division {
  Divisor divisor;
  IntDivisor int_divisor;
  Index dividend;
  int int_dividend;
};

struct Divides : SmallKernel<Division, Extents, 32> {
  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const Index i = block * kThreads + thread_index();
    Division division = arguments.in[i];
    const Index remainder = division.divisor.take_digit(division.dividend);
    division.int_divisor.take_digit(division.int_dividend);
    arguments.out[i] = {division.dividend, remainder, division.int_dividend};
  }
};

TEST(divisors_are_exact_over_their_whole_range) {
  std::mt19937_64 random(2);
  const auto below = [&](Index limit) {  // Often at either end of the range, or next to a power.
    const Index power = Index{1} << random() % 63;
    const Index near = random() % 2 == 0 ? power + random() % 3 - 1 : random() % power;
    return random() % 2 == 0 ? near % limit : limit - 1 - near % limit;
  };
  std::vector<Division> in;
  for (int i = 0; i < 32 * 256; ++i) {
    constexpr Index kMost = std::numeric_limits<Index>::max();
    const auto any_int = [&] { return static_cast<int>(below(std::numeric_limits<int>::max())); };
    in.push_back({Divisor(1 + below(kMost)), IntDivisor(1 + any_int()), below(kMost), any_int()});
  }
  const std::vector<Extents> out = run_kernel<Divides>(in, in.size(), 256);
  for (std::size_t i = 0; i < in.size(); ++i) {
    const Index divisor = in[i].divisor.value();
    CHECK(out[i][0] == in[i].dividend / divisor && out[i][1] == in[i].dividend % divisor);
    CHECK(out[i][2] == in[i].int_dividend / in[i].int_divisor.value());
  }
}

}  // namespace
}  // namespace tileconv::test
