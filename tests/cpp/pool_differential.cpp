// The pools, their gradients and the mean against plain loops, on seeded cases in guarded tensors.
#include <cstdio>
#include <stdexcept>
#include <string>

#include "cpu/kernels/isa.h"
#include "cpu/pool/mean.h"
#include "cpu/pool/pool.h"
#include "cpu/runtime/trace.h"
#include "guarded_tensor.h"
#include "random_problem.h"

namespace tileconv::test {
namespace {

using cpu::Pool;
using cpu::PoolKind;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Index kCasesToReachAll = 500;

void require(bool holds, const std::string& complaint) {
  if (!holds) throw std::runtime_error(complaint);
}

DType random_dtype(Random& random) {
  return random.pick(
      {DType::float32, DType::float32, DType::float64, DType::bfloat16, DType::float16});
}

Axis random_axis(Random& random, PoolKind kind, Index longest) {
  Axis axis{.input = random.between(1, longest)};
  if (kind == PoolKind::adaptive_average) {
    axis.output = random.between(1, random.one_in(4) ? 2 * axis.input : axis.input);
    return axis;
  }
  axis.kernel = random.between(1, random.one_in(6) ? axis.input + 1 : 3);
  axis.stride = random.between(1, axis.kernel + 2);
  axis.dilation = kind == PoolKind::maximum && random.one_in(3) ? random.between(2, 6) : 1;
  axis.pad = random.between(0, axis.kernel / 2);
  const Index room = axis.input + 2 * axis.pad - (axis.kernel - 1) * axis.dilation - 1;
  axis.output = (random.one_in(2) ? ceil_div : floor_div)(room, axis.stride) + 1;
  if ((axis.output - 1) * axis.stride >= axis.input + axis.pad) --axis.output;
  return axis.output > 0 ? axis : random_axis(random, kind, longest);
}

// A few cases are large enough for several boxes and blocks of channels.
Pool random_pool(Random& random) {
  const bool large = random.one_in(8);
  while (true) {
    Pool pool{.kind = random.pick({PoolKind::maximum, PoolKind::maximum, PoolKind::average,
                                   PoolKind::adaptive_average}),
              .dtype = random_dtype(random),
              .channels_last = random.one_in(2),
              .batch = random.between(1, 3),
              .channels = random.between(1, random.pick<Index>({4, 40, 150, 700})),
              .counts_padding = random.one_in(2)};
    if (pool.kind == PoolKind::average && random.one_in(5)) pool.divisor = random.between(1, 9);
    const Index rank = random.between(1, kAxes);
    const Extents longest = large ? Extents{3000, 70, 20} : Extents{400, 24, 8};
    for (Index a = kAxes - rank; a < kAxes; ++a) {
      pool.axes[a] = random_axis(random, pool.kind, longest[rank - 1]);
    }
    const Index work =
        std::max(volume(pool.extents(&Axis::input)),
                 volume(pool.extents(&Axis::output)) * volume(pool.extents(&Axis::kernel)));
    if (pool.batch * pool.channels * work <= (large ? 400'000 : 20'000)) return pool;
  }
}

Shape shape_of(const Pool& pool, Index Axis::* field) {
  const Extents size = pool.extents(field);
  const Index unit = pool.channels_last ? pool.channels : 1;
  return {{pool.batch, pool.channels},
          {pool.channels * volume(size), pool.channels_last ? 1 : volume(size)},
          size,
          {size[1] * size[2] * unit, size[2] * unit, unit}};
}

// Eighths, so that their sums are exact and maxima tie. Returns them in the shape's order.
std::vector<double> fill(Random& random, GuardedTensor& tensor, bool with_non_finite) {
  std::vector<double> values;
  for (const Index offset : tensor.offsets()) {
    double value = static_cast<double>(random.between(-16, 16)) / 8;
    if (with_non_finite && !random.one_in(3)) {
      value = random.one_in(12) ? random.pick({kInfinity, std::nan("")}) : -kInfinity;
    }
    tensor.set(offset, value);
    values.push_back(value);
  }
  return values;
}

// A value, and the sum of the sizes of its terms.
struct Expected {
  double value = 0, size = 0;
  void add(double term) { value += term, size += std::abs(term); }
};

void compare(const std::string& what, DType dtype, const GuardedTensor& tensor,
             const std::vector<Expected>& all) {
  const double sum_error = std::ldexp(16.0, dtype == DType::float64 ? -52 : -23);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const double found = tensor.get(tensor.offsets()[i]), wanted = all[i].value;
    const double subnormal_step = dtype == DType::float16 ? 0x1p-24 : 0;
    const double bound = std::ldexp(std::abs(wanted), -mantissa_bits(dtype)) +
                         sum_error * all[i].size + subnormal_step;
    const bool matches = std::isfinite(wanted) ? std::abs(found - wanted) <= bound
                         : std::isnan(wanted)  ? std::isnan(found)
                                               : found == wanted;
    if (matches) continue;
    throw std::runtime_error(what + " " + std::to_string(i) + " is " + std::to_string(found) +
                             ", not " + std::to_string(wanted));
  }
}

struct PlainWindow {
  std::vector<Index> inputs{0};  // Within a plane, in order.
  Index divisor = 1;
};

PlainWindow plain_window(const Pool& pool, const Extents& output) {
  PlainWindow window;
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = pool.axes[a];
    Index begin = output[a] * axis.stride - axis.pad, end = begin + axis.kernel * axis.dilation;
    if (pool.kind == PoolKind::adaptive_average) {
      begin = output[a] * axis.input / axis.output;
      end = ceil_div((output[a] + 1) * axis.input, axis.output);
    }
    window.divisor *= std::min(end, axis.input + axis.pad) - begin;
    std::vector<Index> inputs;
    for (const Index outer : window.inputs) {
      for (Index at = begin; at < end; at += axis.dilation) {
        if (at >= 0 && at < axis.input) inputs.push_back(outer * axis.input + at);
      }
    }
    window.inputs = inputs;
  }
  if (!pool.counts_padding) window.divisor = std::ssize(window.inputs);
  if (pool.divisor != 0) window.divisor = pool.divisor;
  return window;
}

struct PlainResults {
  std::vector<Expected> output, gradient;
  std::vector<Index> maxima;
};

PlainResults plain_pool(const Pool& pool, const std::vector<double>& x,
                        const std::vector<double>& upstream) {
  const Index planes = pool.batch * pool.channels;
  const Index inputs = std::ssize(x) / planes, outputs = std::ssize(upstream) / planes;
  PlainResults plain{std::vector<Expected>(upstream.size()), std::vector<Expected>(x.size()),
                     std::vector<Index>(upstream.size(), inputs)};
  Index position = 0;
  for_each_index(pool.extents(&Axis::output), [&](const Extents& output) {
    const PlainWindow window = plain_window(pool, output);
    for (Index first = 0, at = position++; at < planes * outputs; at += outputs, first += inputs) {
      if (pool.kind != PoolKind::maximum) {
        for (const Index i : window.inputs) {
          plain.output[at].add(x[first + i] / static_cast<double>(window.divisor));
          plain.gradient[first + i].add(upstream[at] / static_cast<double>(window.divisor));
        }
        continue;
      }
      double& best = plain.output[at].value = -kInfinity;
      for (const Index i : window.inputs) {
        if (i != window.inputs[0] && !(x[first + i] > best) && !std::isnan(x[first + i])) continue;
        best = x[first + i];
        plain.maxima[at] = i;
      }
      if (!window.inputs.empty()) plain.gradient[first + plain.maxima[at]].add(upstream[at]);
    }
  });
  return plain;
}

// Runs on one thread and then on several, which must give the same bits.
template <class Run>
void run_twice(Random& random, GuardedTensor& result, Run run) {
  run(1);
  const std::vector<char> alone = result.snapshot();
  result.clear();
  run(random.pick({2, 3, 16}));
  require(result.snapshot() == alone, "the bits depend on the threads");
}

void check_pool(Random& random, const std::string& isa) {
  const Pool pool = random_pool(random);
  const cpu::Kernels& kernels = cpu::kernels_for(isa, pool.dtype);
  const bool guard_end = random.one_in(2), maximum = pool.kind == PoolKind::maximum;
  GuardedTensor x(pool.dtype, shape_of(pool, &Axis::input), guard_end);
  GuardedTensor y(pool.dtype, shape_of(pool, &Axis::output), guard_end);
  GuardedTensor upstream(pool.dtype, shape_of(pool, &Axis::output), guard_end);
  const Index tap_bytes = cpu::tap_bytes(pool);
  const GuardedTensor tap_memory(DType::float16, shape_of_bias(ceil_div(tap_bytes, 2)), guard_end);
  char* const taps = static_cast<char*>(tap_memory.data()) + (guard_end ? tap_bytes % 2 : 0);
  const std::vector<double> inputs = fill(random, x, maximum && random.one_in(3));
  const PlainResults plain = plain_pool(pool, inputs, fill(random, upstream, false));

  run_twice(random, y, [&](int threads) {
    void* const kept = maximum && threads > 1 ? taps : nullptr;
    cpu::pool_forward(kernels, pool, x.data(), y.data(), kept, threads);
  });
  compare("output", pool.dtype, y, plain.output);
  if (maximum) {
    std::vector<Index> maxima(plain.maxima.size());
    cpu::locate_maxima(kernels, pool, taps, maxima.data());
    require(maxima == plain.maxima, "a maximum lies elsewhere");
    cpu::note(volume(pool.extents(&Axis::kernel)) > 256 ? "wide taps" : "byte taps");
  }
  x.clear();
  run_twice(random, x, [&](int threads) {
    cpu::pool_backward(kernels, pool, upstream.data(), maximum ? taps : nullptr, x.data(), threads);
  });
  compare("gradient", pool.dtype, x, plain.gradient);
}

void check_mean(Random& random, const std::string& isa) {
  cpu::Mean mean{.dtype = random_dtype(random)};
  do {
    mean.outer = random.between(1, random.pick<Index>({1, 5, 3000}));
    mean.length = random.between(1, random.pick<Index>({3, 100, 50'000}));
    mean.inner = random.between(1, random.pick<Index>({1, 1, 70, 2500}));
  } while (mean.outer * mean.length * mean.inner > 150'000);
  const bool guard_end = random.one_in(2);
  GuardedTensor x(mean.dtype, shape_of_bias(mean.outer * mean.length * mean.inner), guard_end);
  GuardedTensor y(mean.dtype, shape_of_bias(mean.outer * mean.inner), guard_end);
  const std::vector<double> inputs = fill(random, x, false);
  std::vector<Expected> means(mean.outer * mean.inner);
  auto next = inputs.begin();
  for_each_index({mean.outer, mean.length, mean.inner}, [&](const Extents& at) {
    means[at[0] * mean.inner + at[2]].add(*next++ / static_cast<double>(mean.length));
  });
  run_twice(random, y, [&](int threads) {
    cpu::take_mean(cpu::kernels_for(isa, mean.dtype), mean, x.data(), y.data(), threads);
  });
  compare("mean", mean.dtype, y, means);
}

int run_cases(Index count, Index first_seed) {
  const std::vector<std::string> isas = cpu::available_isas();
  const cpu::Trace trace;
  Index failures = 0;
  for (Index seed = first_seed; seed < first_seed + count; ++seed) {
    Random random(seed);
    const std::string& isa = isas[seed % isas.size()];
    try {
      (random.one_in(5) ? check_mean : check_pool)(random, isa);
    } catch (const std::runtime_error& error) {
      ++failures;
      std::printf("seed %lld, %s: %s\n", static_cast<long long>(seed), isa.c_str(), error.what());
    }
  }
  for (const char* variant : {"pool in place", "pool staged", "byte taps", "wide taps",
                              "mean in pieces", "second thread"}) {
    if (count < kCasesToReachAll || trace.seen.notes.contains(variant)) continue;
    ++failures;
    std::printf("no case reached: %s\n", variant);
  }
  std::printf("%lld of %lld cases failed\n", static_cast<long long>(failures),
              static_cast<long long>(count));
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace tileconv::test

int main(int argc, char** argv) {
  if (argc < 2) {
    std::puts("usage: pool_differential CASES [FIRST_SEED]");
    return 2;
  }
  return tileconv::test::run_cases(std::stoll(argv[1]), argc > 2 ? std::stoll(argv[2]) : 0);
}
