// Frozen layers against a plain loop in float64, and their fusions against the same work in passes
// of its own. Each case has a seed, and every tensor lies against a guard page.
#include <cstdio>
#include <map>
#include <string>

#include "cpu/frozen/layer.h"
#include "cpu/frozen/memory.h"
#include "cpu/kernels/isa.h"
#include "cpu/runtime/trace.h"
#include "pass_case.h"

namespace tileconv::test {
namespace {

constexpr Index kCasesToReachAll = 1000;
constexpr const char* kVariants[] = {"frozen pointwise",
                                     "frozen dense",
                                     "padded copy",
                                     "ragged panel",
                                     "residual overwritten",
                                     "frozen depthwise",
                                     "frozen expansion",
                                     "winograd",
                                     "shared input",
                                     "flat outputs",
                                     "run again",
                                     "direct across channels",
                                     "x filled",
                                     "outputs beyond the input"};

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

ActivationStrides side_by_side(Index channels, const Extents& size) {
  return {channels * volume(size), 1, {channels * size[2] * size[1], channels * size[2], channels}};
}

Problem with_dense_result(Problem p, Pass pass) {
  if (pass == Pass::forward) {
    p.y = side_by_side(p.groups * p.out_channels, p.extents(&Axis::output));
  } else {
    p.x = side_by_side(p.groups * p.in_channels, p.extents(&Axis::input));
  }
  return p;
}

enum class Kind : std::uint8_t { any, pointwise, depthwise, dense };

Problem draw_usual_layer(Random& random, Kind kind) {
  const auto channels = [&] {
    return random.pick({8, 16, 24, 40, 64, 72, 144}) + random.pick({0, 0, 0, 1, -3});
  };
  Problem p{.rank = 2, .batch = random.between(1, 3)};
  if (kind == Kind::depthwise) {
    p.groups = channels();
  } else {
    p.in_channels = kind == Kind::pointwise && random.one_in(6) ? 700 : channels();
    p.out_channels = channels();
  }
  for (const int a : {1, 2}) {
    Index kernel = kind == Kind::pointwise ? 1 : 3;
    if (kind == Kind::depthwise) kernel = random.pick<Index>({3, 3, 5, 7, a == 1 ? 1 : 3});
    const Index length =
        random.one_in(a == 1 ? 4 : 8) ? random.between(20, 70) : random.between(1, 16);
    p.axes[a] = random_axis(random, kernel, random.pick({1, 1, 1, 2}), length);
  }
  lay_out_randomly(random, p, Pass::forward);
  if (!random.one_in(4)) p.x = side_by_side(p.groups * p.in_channels, p.extents(&Axis::input));
  return p;
}

Problem draw_layer(Random& random, Kind kind, Pass pass) {
  constexpr double kMostWork = 6e6;
  Problem p;
  do {
    p = kind == Kind::any ? random_problem(random, pass, kMostWork)
                          : draw_usual_layer(random, kind);
  } while (work_of(p) > kMostWork || work_of(p) == 0 ||
           p.batch * p.in_channels * p.out_channels == 0);
  return with_dense_result(p, pass);
}

Activation draw_activation(Random& random) {
  return {static_cast<ActivationKind>(random.between(0, kActivationKinds - 1)), 0.25};
}

std::vector<double> take_values(GuardedTensor& tensor) {
  std::vector<double> values;
  for (const Index offset : tensor.offsets()) {
    const double value = tensor.get(offset);
    values.push_back(std::isnan(value) ? -0x1p999 : value);  // So that NaN equals NaN.
  }
  tensor.clear();
  return values;
}

int some_threads(Random& random) { return random.pick<int>({2, 3, 16}); }

void check_layer(Random& random, const Problem& p, Pass pass, const cpu::Options& options,
                 const cpu::Trace& trace) {
  const Values values = random.one_in(4) ? Values::flat : random_values(random);
  PassCase given(random, p, pass, values);
  Operand& result = given.result();
  cpu::FrozenPass frozen{p, pass, {{given.x.data(), given.w.data(), given.y.data()}}};
  if (given.has_bias) frozen.operands.read.bias = given.bias.data();
  (pass == Pass::forward ? frozen.operands.written.y : frozen.operands.written.x) = result.data();
  cpu::FrozenLayer layer;
  layer.run(frozen, options, 1);
  given.check(trace.seen.notes.contains("winograd"));

  layer.run(frozen, options, some_threads(random));
  Operand residual(p.dtype, pass == Pass::forward ? shape_of_y(p) : shape_of_x(p), true);
  if (element_bytes(p.dtype) > 2) {
    residual.fill(random, Values::signed_reals, random.one_in(8));
    frozen.activation = draw_activation(random);
    // The depthwise driver takes none, and the general one sums in another order.
    const bool adds = random.one_in(2) && !trace.seen.notes.contains("frozen depthwise");
    if (adds) frozen.residual = residual.data();
    cpu::Epilogue(cpu::kernels_for(options.isa, p.dtype), frozen.activation, frozen.residual)
        .apply({result.data(), p.dtype}, 0, 1, result.span(), result.span());
  }
  const std::vector<double> apart = take_values(result);
  for (const int threads : {1, some_threads(random)}) {
    layer.run(frozen, options, threads);
    require(take_values(result) == apart, "an epilogue, or the threads, change a result");
  }
  if (frozen.residual != nullptr &&
      cpu::may_overwrite_residual(cpu::kernels_for(options.isa, p.dtype), frozen)) {
    cpu::note("residual overwritten");
    frozen.operands.written.y = residual.data();
    layer.run(frozen, options, some_threads(random));
    require(take_values(residual) == apart, "a result differs in its residual's place");
  }
  require(trace.seen.notes.at("weights packed") == 1, "the weights were packed again");
}

void check_expansion(Random& random, Problem second, const cpu::Options& options) {
  const Extents size = second.extents(&Axis::input);
  Problem first{.rank = 2,
                .batch = second.batch,
                .in_channels = random.pick({1, 5, 16, 24, 600}),
                .out_channels = second.groups};
  for (const int a : {1, 2}) first.axes[a] = {.input = size[a], .output = size[a]};
  lay_out_randomly(random, first, Pass::forward);
  if (!random.one_in(4)) first.x = side_by_side(first.in_channels, size);
  first.y = second.x = side_by_side(second.groups, size);

  Operand x(first.dtype, shape_of_x(first), true), expanded(first.dtype, shape_of_y(first), true);
  Operand y(first.dtype, shape_of_y(second), true);
  Operand first_w(first.dtype, shape_of_w(first), true), w(first.dtype, shape_of_w(second), true);
  Operand first_bias(first.dtype, shape_of_bias(second.groups), true);
  Operand bias(first.dtype, shape_of_bias(second.groups), true);
  for (Operand* operand : {&x, &first_w, &w, &first_bias, &bias})
    operand->fill(random, Values::signed_reals, operand == &x && random.one_in(6));
  const cpu::FrozenPass expansion{
      first,
      Pass::forward,
      {{.x = x.data(), .w = first_w.data(), .bias = first_bias.data()}, {.y = expanded.data()}},
      draw_activation(random)};
  const cpu::FrozenPass depthwise{
      second,
      Pass::forward,
      {{.x = expanded.data(), .w = w.data(), .bias = bias.data()}, {.y = y.data()}},
      draw_activation(random)};
  cpu::FrozenLayer pointwise, layer;
  pointwise.run(expansion, options, 1);
  layer.run(depthwise, options, 1);
  const std::vector<double> apart = take_values(y);
  expanded.clear();
  for (const int threads : {1, some_threads(random)}) {
    if (!layer.run_expansion(pointwise, expansion, depthwise, options, threads)) return;
    require(take_values(y) == apart, "an expansion on the way changes a result");
  }
}

void check_kept_memory() {
  constexpr std::size_t kBytes = 3000;
  {
    const cpu::KeepingMemory keeping;
    void* const first = cpu::take_kept_memory(kBytes);
    cpu::give_back_kept_memory(first);
    require(cpu::take_kept_memory(kBytes + 1) == first, "a block was not used again");
    cpu::give_back_kept_memory(first);
    for (int i = 0; i < 5000; ++i) cpu::give_back_kept_memory(cpu::take_kept_memory(1));
    require(cpu::idle_kept_bytes() > 0 && cpu::idle_kept_bytes() < kBytes, "an idle block stayed");
  }
  require(cpu::idle_kept_bytes() == 0, "blocks outlived the last frozen layer");
}

int run_cases(Index count, Index first_seed) {
  check_kept_memory();
  const std::vector<std::string> isas = cpu::available_isas();
  std::map<std::string, Index> reached;
  Index failures = 0;
  for (Index seed = first_seed; seed < first_seed + count; ++seed) {
    Random random(seed);
    const auto kind = static_cast<Kind>(random.between(0, 3));
    const Pass pass = kind == Kind::any && random.one_in(3) ? Pass::input_gradient : Pass::forward;
    cpu::Options options{.isa = isas[random.between(0, std::ssize(isas) - 1)]};
    if (random.one_in(2)) options.family = Family::winograd;
    const Problem problem = draw_layer(random, kind, pass);
    const cpu::Trace trace;
    try {
      check_layer(random, problem, pass, options, trace);
      if (kind == Kind::depthwise) check_expansion(random, problem, options);
    } catch (const std::runtime_error& error) {
      ++failures;
      std::printf("%s: seed %lld, %s\n%s\n", error.what(), static_cast<long long>(seed),
                  options.isa.c_str(), describe(problem).c_str());
    }
    for (const auto& [what, times] : trace.seen.notes) ++reached[what];
  }
  for (const char* variant : kVariants) {
    if (count < kCasesToReachAll || reached.contains(variant)) continue;
    std::printf("NOT REACHED: %s\n", variant);
    ++failures;
  }
  std::printf("%lld of %lld frozen cases failed\n", static_cast<long long>(failures),
              static_cast<long long>(count));
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace tileconv::test

int main(int argc, char** argv) {
  if (argc < 2) {
    std::puts("usage: frozen_differential CASES [FIRST_SEED]");
    return 2;
  }
  return tileconv::test::run_cases(std::stoll(argv[1]), argc > 2 ? std::stoll(argv[2]) : 0);
}
