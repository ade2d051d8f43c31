// Seeded problems that aim at the seams: vector and tile edges, thin and wide channels, windows in
// the padding, and views of every sort.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <numeric>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "core/problem.h"

namespace tileconv::test {

// Not std's distributions: they differ between libraries, and a seed must name one case everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}
  Index between(Index low, Index high) {
    return low + static_cast<Index>(engine_() % (high - low + 1));
  }
  bool one_in(Index n) { return between(1, n) == 1; }
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-52 - 1; }
  template <class T = Index>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

enum class Order : std::uint8_t { planar, interleaved, shuffled };

// Strides for outer, channel, depth, height and width. A tensor that is only read may repeat
// values.
inline std::array<Index, 5> random_strides(Random& random, const std::array<Index, 5>& size,
                                           Order order, bool written) {
  std::array<int, 5> inner_first = {4, 3, 2, 1, 0};
  if (order == Order::interleaved) inner_first = {1, 4, 3, 2, 0};
  for (int i = 1; order == Order::shuffled && i < 5; ++i) {
    std::swap(inner_first[i], inner_first[random.between(0, i)]);
  }
  const bool view = random.one_in(5);
  std::array<Index, 5> strides{};
  Index next = view && random.one_in(4) ? 2 : 1;
  for (const int axis : inner_first) {
    strides[axis] = next;
    if (view && size[axis] == 1) strides[axis] = random.between(0, 99);
    if (view && !written && random.one_in(8)) strides[axis] *= random.between(-1, 0);
    next *= std::max<Index>(1, size[axis]);
    if (view && random.one_in(3)) next += random.between(1, 3);
  }
  return strides;
}

inline Axis random_axis(Random& random, Index kernel, Index stride, Index length) {
  Axis axis{.input = length, .kernel = kernel, .stride = stride};
  if (random.one_in(stride > 1 ? 8 : 4)) axis.dilation = random.pick({2, 2, 3, 4, 7, 40});
  const Index span = (kernel - 1) * axis.dilation + 1;
  const auto random_pad = [&] {
    return random.one_in(4) ? random.between(-2, span + 3)
                            : random.pick<Index>({0, span / 2, span / 2});
  };
  axis.pad = random_pad();
  const Index padded = length + axis.pad + (random.one_in(4) ? random_pad() : axis.pad);
  axis.output = std::max<Index>(0, padded - span) / stride + 1;
  return axis;
}

inline void choose_channels(Random& random, Problem& problem) {
  const auto near_edge = [&] {
    return random.pick({4, 8, 16, 16, 32, 48, 64, 96, 128, 256}) + random.pick({0, 0, 0, -1, 1});
  };
  const auto any = [&] { return random.one_in(2) ? near_edge() : random.between(1, 20); };
  const Index kind = random.between(0, 9);
  if (kind < 3) {  // Depthwise, or narrow groups.
    problem.groups = any();
    problem.in_channels = kind == 0 ? random.pick({2, 3, 4, 8}) : 1;
    problem.out_channels = random.one_in(4) ? random.between(1, 9) : problem.in_channels;
  } else {
    problem.groups = kind == 3 ? random.between(2, 4) : 1;
    problem.in_channels = kind == 4 ? random.between(1, 4) : any();
    problem.out_channels = kind == 5 ? random.between(1, 4) : any();
    if (random.one_in(40)) (random.one_in(2) ? problem.in_channels : problem.out_channels) = 520;
  }
}

// An upper bound on the multiplications of a pass, and on the size of each tensor.
inline double work_of(const Problem& problem) {
  const Index positions = std::max(volume(problem.extents(&Axis::output)) * problem.taps(),
                                   volume(problem.extents(&Axis::input)));
  constexpr Index kElementCost = 12;  // Filling and checking an element is slower than a term.
  const Index elements = volume(problem.extents(&Axis::output)) * problem.out_channels +
                         volume(problem.extents(&Axis::input)) * problem.in_channels;
  return static_cast<double>(std::max<Index>(1, problem.batch) * problem.groups) *
         static_cast<double>(positions * problem.in_channels * problem.out_channels +
                             kElementCost * elements);
}

inline Problem random_shape(Random& random) {
  Problem problem{.dtype = random.pick({DType::float32, DType::float32, DType::float64,
                                        DType::bfloat16, DType::float16}),
                  .rank = static_cast<int>(random.pick({1, 2, 2, 2, 3})),
                  .batch = random.pick({1, 1, 2, 3, 5, 17})};
  choose_channels(random, problem);
  const auto any_kernel = [&] { return random.pick({1, 1, 2, 3, 3, 3, 3, 4, 5, 7, 10, 31}); };
  const auto any_stride = [&] { return random.pick({1, 1, 1, 1, 1, 2, 2, 2, 3, 4, 8, 50}); };
  const Index kernel = any_kernel();
  const Index stride = any_stride();
  const bool covering = random.one_in(12);
  const bool overhanging = random.one_in(12);
  const bool framing = random.one_in(8);
  if (framing && random.one_in(2)) problem.in_channels = random.between(1, 3);
  const bool square = !random.one_in(4);
  for (int a = kAxes - problem.rank; a < kAxes; ++a) {
    Index length = random.one_in(3) ? random.pick({8, 16, 32, 64}) + random.pick({0, 0, -1, 1})
                                    : random.between(1, 14);
    if (random.one_in(problem.rank == 1 ? 3 : 12)) length *= random.between(2, 40);
    const Index own_kernel = square ? kernel : any_kernel();
    problem.axes[a] = random_axis(random, own_kernel, square ? stride : any_stride(), length);
    if (framing) {  // Frames, as in a patch embedding or a filter bank. Most are whole.
      const Index hop = random.pick({2, 3, 4, 16});
      const Index hops = random.between(1, 3);
      const Index pad = random.between(0, 1);
      problem.axes[a] = {
          (length + hops - 1) * hop, length + 2 * pad, hops * hop, hop, 1, pad * hop};
      for (Index Axis::* field : {&Axis::input, &Axis::kernel, &Axis::pad}) {
        if (random.one_in(5)) problem.axes[a].*field += random.between(1 - hop, hop - 1);
      }
    } else if (overhanging) {  // Some taps meet only padding.
      const Index dilation = random.pick({1, 1, 3});
      Axis& axis = problem.axes[a];
      axis = {random.between(1, 5), 1, random.pick({3, 4, 7, 9}), random.pick({1, 1, 2}), dilation};
      axis.pad = axis.kernel / 2 * dilation - random.between(0, 1);
      axis.output = ceil_div(axis.input, axis.stride);
    } else if (covering && !random.one_in(4)) {  // The kernel is about as long as the input.
      const Index outputs = std::min(length, random.pick<Index>({1, 1, 2, 3}));
      problem.axes[a] = {.input = length, .output = outputs, .kernel = length + 1 - outputs};
    }
  }
  if (problem.rank == 2 && random.one_in(25)) {  // A stem, whose parts share their vectors.
    problem.groups = 1;
    problem.in_channels = random.between(2, 4);
    const Index side = random.between(3, 8);
    for (const int a : {1, 2})
      problem.axes[a] = random_axis(random, side, 2, random.between(8, 40));
  }
  if (problem.groups > 4 && random.one_in(6)) {  // Unpadded, so that it may be read in place.
    for (Axis& axis : problem.axes) {
      axis.kernel = std::min(axis.kernel, axis.input);
      axis = {axis.input, (axis.input - axis.kernel) / axis.stride + 1, axis.kernel, axis.stride};
    }
  }
  if (random.one_in(100))
    *random.pick({&problem.batch, &problem.in_channels, &problem.out_channels}) = 0;
  return problem;
}

inline void lay_out_randomly(Random& random, Problem& problem, Pass pass) {
  const auto any_order = [&] {
    return random.pick(
        {Order::planar, Order::planar, Order::interleaved, Order::interleaved, Order::shuffled});
  };
  const Order usual = any_order();
  const auto strides = [&](Index outer, Index channels, Index Axis::* length, Pass writer) {
    const Extents space = problem.extents(length);
    const Order order = random.one_in(5) ? any_order() : usual;
    const auto all = random_strides(random, {outer, channels, space[0], space[1], space[2]}, order,
                                    pass == writer);
    return ActivationStrides{all[0], all[1], {all[2], all[3], all[4]}};
  };
  const Index groups = problem.groups;
  problem.x =
      strides(problem.batch, groups * problem.in_channels, &Axis::input, Pass::input_gradient);
  problem.y = strides(problem.batch, groups * problem.out_channels, &Axis::output, Pass::forward);
  const ActivationStrides w = strides(groups * problem.out_channels, problem.in_channels,
                                      &Axis::kernel, Pass::weight_gradient);
  problem.w = {w.batch * problem.out_channels, w.batch, w.channel, w.space};
}

inline Problem random_problem(Random& random, Pass pass, double most_work) {
  Problem problem = random_shape(random);
  while (work_of(problem) > most_work) problem = random_shape(random);
  lay_out_randomly(random, problem, pass);
  return problem;
}

inline std::string describe(const Problem& p) {
  std::ostringstream text;
  text << "dtype " << static_cast<int>(p.dtype) << ", batch " << p.batch << ", groups " << p.groups
       << ", channels " << p.in_channels << " -> " << p.out_channels
       << ", strides of batch and channel: x " << p.x.batch << " " << p.x.channel << ", y "
       << p.y.batch << " " << p.y.channel << ", w " << p.w.out << " " << p.w.in;
  for (int a = kAxes - p.rank; a < kAxes; ++a) {
    const Axis& axis = p.axes[a];
    text << "\n  " << axis.input << " -> " << axis.output << ", kernel " << axis.kernel
         << ", stride " << axis.stride << ", dilation " << axis.dilation << ", pad " << axis.pad
         << ", strides: x " << p.x.space[a] << ", y " << p.y.space[a] << ", w " << p.w.tap[a];
  }
  return text.str();
}

}  // namespace tileconv::test
