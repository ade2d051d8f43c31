#include "cpu/plan/pass_plan.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "cpu/kernels/isa.h"
#include "cpu/plan/dead_taps.h"
#include "cpu/plan/fill.h"
#include "cpu/plan/input_gradient.h"
#include "cpu/plan/space_to_depth.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// There is no position to tile, so the result is empty or, for weights, zero.
bool has_no_positions(const Problem& problem, Pass pass) {
  const bool of_x = pass == Pass::input_gradient;
  const Extents extents = problem.extents(of_x ? &Axis::input : &Axis::output);
  return problem.batch == 0 || problem.groups == 0 ||
         (of_x ? problem.in_channels : problem.out_channels) == 0 ||
         std::ranges::find(extents, 0) != extents.end();
}

// A depthwise weight gradient without input channels leaves just its sums for the bias.
Problem bias_sums_of(const Problem& problem) {
  Problem sums{.dtype = problem.dtype,
               .batch = problem.batch,
               .groups = problem.groups * problem.out_channels,
               .in_channels = 0,
               .x = problem.y,
               .y = problem.y};
  for (int a = 0; a < kAxes; ++a) sums.axes[a].input = sums.axes[a].output = problem.axes[a].output;
  return sums;
}

// A transposed convolution's bias, for these many channels of a subproblem.
std::vector<std::byte> mapped_bias(Address bias, const ChannelMap& map, Index channels) {
  const Index bytes = element_bytes(bias.dtype);
  std::vector<std::byte> result(channels * bytes);
  for (Index i = 0; i < channels; ++i) {
    std::memcpy(&result[i * bytes], (bias + (map.first + i / map.repeats % map.count)).data, bytes);
  }
  return result;
}

}  // namespace

PassPlan::PassPlan(const Problem& problem, Pass pass, const Options& options, Weights weights)
    : problem_(pass == Pass::bias_gradient ? bias_sums_of(problem) : problem),
      pass_(pass),
      options_(options),
      weights_(weights) {
  if (pass == Pass::both_gradients) {
    add_both_gradients();
  } else {
    add_pass(problem_, pass == Pass::bias_gradient ? Pass::weight_gradient : pass);
  }
}

Job PassPlan::job_of(const Problem& problem, Pass pass) const {
  Job job(kernels_for(options_.isa, problem.dtype), problem, pass);
  job.weights = weights_;
  job.corrects = options_.corrects;
  job.densities = options_.densities.value_or(Densities());
  if (pass == Pass::forward && pass_ != pass) job.densities.x = job.densities.y;
  return job;
}

void PassPlan::add_pass(const Problem& problem, Pass pass) {
  if (has_no_positions(problem, pass)) {
    fills_weights_ |= pass == Pass::weight_gradient;
    return;
  }
  Subproblem whole{problem, pass, {.count = problem.groups * problem.in_channels}};
  for (int a = 0; a < kAxes; ++a) drop_dead_taps(whole, a);
  fills_weights_ |= pass == Pass::weight_gradient && whole.problem.taps() < problem.taps();
  if (pass != Pass::input_gradient) return add_stage({space_to_depth(whole)});
  const std::vector<Rewrite> rewrites = rewrites_of_input_gradient(whole);
  const Rewrite& rewrite =
      rewrites.size() == 1 ? rewrites[0]
                           : *std::ranges::min_element(
                                 rewrites, {}, [&](const Rewrite& one) { return cycles_of(one); });
  fills_x_ = rewrite.leaves_gaps;
  add_stage(rewrite.subproblems);
}

// A typical subproblem stands for all.
double PassPlan::cycles_of(const Rewrite& rewrite) const {
  constexpr double kSubproblemCycles = 5000;
  const auto& subs = rewrite.subproblems;
  double cycles = rewrite.leaves_gaps ? fill_cycles(x_layout(problem_, problem_.x)) : 0;
  if (subs.empty()) return cycles;
  const Subproblem& typical = subs[subs.size() / 2];
  const Candidate best = rank_methods(job_of(typical.problem, typical.pass), options_).front();
  return cycles + real(std::ssize(subs)) * (best.estimate.cost.cycles() + kSubproblemCycles);
}

void PassPlan::add_stage(const std::vector<Subproblem>& stage) {
  constexpr Index kDriverBytes = 4096;
  constexpr Index kRecent = 64;  // Subproblems that are alike mostly lie this close.
  std::vector<Subpass> subpasses;
  for (const Subproblem& sub : stage) {
    Subpass subpass{.channels = sub.channels,
                    .x_offset = sub.x_offset,
                    .w_offset = sub.w_offset,
                    .exchanges_x_and_y = sub.pass == Pass::forward && pass_ != Pass::forward,
                    .packed_offset = packed_bytes_};
    const Index count = std::ssize(subpasses);
    for (Index i = count - 1; i >= std::max<Index>(0, count - kRecent) && !subpass.driver; --i) {
      if (stage[i].problem != sub.problem) continue;
      subpass.method = subpasses[i].method;
      subpass.driver = subpasses[i].driver;
    }
    if (!subpass.driver) {
      const Job job = job_of(sub.problem, sub.pass);
      const Candidate best = rank_methods(job, options_).front();
      subpass.method = best.method;
      subpass.driver = plan_driver(job, best);
      held_bytes_ += kDriverBytes + subpass.driver->table_bytes();
    }
    const Driver& driver = *subpass.driver;
    packed_bytes_ += round_up(driver.packed_elements() * driver.job().element_bytes(), kCacheLine);
    held_bytes_ += sizeof(Subpass);
    subpasses.push_back(std::move(subpass));
  }
  if (!subpasses.empty()) stages_.push_back(std::move(subpasses));
}

// One sweep, if there is one that costs less than the two passes, or one that a test asks for.
void PassPlan::add_both_gradients() {
  for (const Pass pass : {Pass::weight_gradient, Pass::input_gradient}) {
    add_pass(one_gradient_of(problem_, pass), pass);
  }
  if (stages_.size() != 2 || stages_[1].size() != 1) return;  // It is empty, or was rewritten.
  if (has_no_positions(problem_, Pass::forward)) return;
  const std::vector<Candidate> sweeps = rank_methods(job_of(problem_, pass_), options_);
  if (sweeps.empty()) return;
  const auto& [method, estimate] = sweeps.front();
  if (overruled(*method, options_) || estimate.wastes_scratch) return;
  constexpr double kSecondRead = 1.1;  // Two passes fetch from memory twice, which no rate counts.
  if (!options_.family && estimate.cost.cycles() >= kSecondRead * cycles()) return;
  stages_.clear();
  packed_bytes_ = held_bytes_ = 0;
  fills_x_ = fills_weights_ = false;
  add_stage({{problem_, pass_}});
}

double PassPlan::cycles() const {
  double sum = 0;
  for (const auto& stage : stages_) {
    for (const Subpass& subpass : stage) sum += subpass.driver->job().cycles;
  }
  return sum;
}

// A typical subpass stands for all.
Plan PassPlan::describe() const {
  if (stages_.empty()) return {.tiles = "none", .reason = "a tensor is empty"};
  const std::vector<Subpass>& stage = stages_.back();
  const Subpass& typical = stage[stage.size() / 2];
  const Job& job = typical.driver->job();
  Plan plan = typical.driver->describe();
  plan.family = typical.method->family;
  const std::vector<Candidate> ranked = rank_methods(job, options_);
  plan.reason = reason_for(ranked);
  plan.cost = (real(std::ssize(stage)) * ranked[0].estimate.cost).terms();
  plan.tasks *= std::ssize(stage);
  plan.shared_bytes += typical.driver->table_bytes();
  plan.multiplications =
      real(std::ssize(stage)) * real(volume(job.correlation.extents())) *
      real(job.correlation.taps()) *
      real(job.problem.groups * job.problem.in_channels * job.problem.out_channels);
  if (stage.size() > 1)
    plan.tiles += ", in each of " + std::to_string(stage.size()) + " subproblems";
  return plan;
}

PackedWeights PassPlan::pack(const void* w, int threads) const {
  PackedWeights packed(packed_bytes_);
  for (const auto& stage : stages_) {
    for (const Subpass& subpass : stage) {
      if (subpass.driver->packed_elements() == 0) continue;
      const Job& job = subpass.driver->job();
      const Address weights = Address(w, problem_.dtype) + subpass.w_offset;
      subpass.driver->pack({job.correlation.weights, weights.data},
                           {packed.data() + subpass.packed_offset, job.kernels.dtype},
                           Team(threads));
    }
  }
  return packed;
}

bool PassPlan::run_subpass(const Subpass& subpass, Operands operands, const PackedWeights* packed,
                           Team team, const Fusion* fusion, const Epilogue* epilogue) const {
  const Driver& driver = *subpass.driver;
  const Job& job = driver.job();
  const DType dtype = problem_.dtype;
  auto& [read, written] = operands;
  std::vector<std::byte> bias;
  if (job.pass == Pass::input_gradient || subpass.exchanges_x_and_y) {
    if (read.bias != nullptr) {
      const TensorLayout& layout = job.correlation.bias;
      bias = mapped_bias({read.bias, dtype}, subpass.channels, layout.groups * layout.channels);
      read.bias = bias.data();
    }
    written.x = (Address(written.x, dtype) + subpass.x_offset).data;
  }
  if (job.pass == Pass::weight_gradient) {
    written.w = (Address(written.w, dtype) + subpass.w_offset).data;
  } else {
    read.w = (Address(read.w, dtype) + subpass.w_offset).data;
  }
  if (subpass.exchanges_x_and_y) {
    read.x = read.y;
    written.y = written.x;
  }
  Address weights;
  if (packed != nullptr && driver.packed_elements() > 0) {
    weights = {packed->data() + subpass.packed_offset, job.kernels.dtype};
  }
  team = team.for_work(job.cycles);
  const bool finished = [&] {
    if (epilogue != nullptr) return driver.run_before(*epilogue, operands, weights, team);
    if (fusion == nullptr) return driver.run(operands, weights, team);
    return static_cast<const FusingDriver&>(driver).run_fused(*fusion, operands, weights, team);
  }();
  if (finished && Trace::noting() != nullptr) {
    note(subpass.method->name);
    note(("tiles: " + driver.describe().tiles).c_str());
  }
  return finished;
}

Fusible PassPlan::fusible() const {
  if (stages_.size() != 1 || stages_[0].size() != 1) return {};
  const auto* driver = dynamic_cast<const FusingDriver*>(stages_[0][0].driver.get());
  if (driver == nullptr || driver->job().pass != pass_) return {};
  Fusible parts = driver->fusible();
  // A rewrite may have made channels of positions.
  parts.prologue &= driver->job().problem.in_channels == problem_.in_channels;
  return parts;
}

bool PassPlan::run_fused(const Fusion& fusion, const Operands& operands, int threads) const {
  if (!run_subpass(stages_[0][0], operands, nullptr, Team(threads), &fusion, nullptr)) return false;
  if (fusion.prologue != nullptr) note(pass_ == Pass::forward ? "prologue" : "prologue and gate");
  if (fusion.moments != nullptr) note("moments in registers");
  if (fusion.correction != nullptr) note("correction in tiles");
  return true;
}

void PassPlan::run(const Operands& given, int threads, const PackedWeights* packed,
                   const Epilogue* epilogue) const {
  Operands operands = given;
  if (pass_ == Pass::bias_gradient)
    operands = {{.x = given.read.y, .y = given.read.y}, {.bias = given.written.bias}};
  if (fills_x_) {
    note("x filled");
    const ActivationStrides& strides =
        pass_ == Pass::both_gradients ? problem_.x_gradient : problem_.x;
    fill({x_layout(problem_, strides), operands.written.x}, {operands.read.bias, problem_.dtype},
         Team(threads));
  }
  if (fills_weights_) {
    note("weights filled");
    const WeightStrides& strides = pass_ == Pass::both_gradients ? problem_.w_gradient : problem_.w;
    fill({weight_layout(problem_, strides), operands.written.w}, {}, Team(threads));
    fill({bias_layout(problem_, problem_.out_channels), operands.written.bias}, {}, Team(1));
  }
  const Team team = Team(threads).for_work(cycles());
  std::atomic<bool> finished{true};
  Index finished_stages = 0;
  // A forward pass is one subpass. Those of an input gradient each write only a part.
  const Epilogue* const of_subpass = pass_ == Pass::forward ? epilogue : nullptr;
  for (const std::vector<Subpass>& stage : stages_) {
    // Many subpasses run side by side, and a few one after the other, each on all threads.
    const bool side_by_side = std::ssize(stage) >= Index{4} * team.working;
    if (stage.size() > 1) note(side_by_side ? "subproblems side by side" : "subproblems in turn");
    for_each_task(std::ssize(stage), side_by_side ? team : Team(1), [&](Index i) {
      if (finished && !run_subpass(stage[i], operands, packed, side_by_side ? Team(1) : team,
                                   nullptr, of_subpass)) {
        finished = false;
      }
    });
    finished_stages += finished ? 1 : 0;
  }
  if (finished && epilogue != of_subpass)
    epilogue->apply({x_layout(problem_, problem_.x), operands.written.x}, Team(threads));
  if (finished) return;
  note("run again");
  Options careful = options_;
  careful.non_finite = true;
  if (finished_stages > 0) {  // Of both gradients, the weights have theirs.
    return PassPlan(one_gradient_of(problem_, Pass::input_gradient), Pass::input_gradient, careful)
        .run(operands, threads);
  }
  PassPlan(problem_, pass_ == Pass::bias_gradient ? Pass::weight_gradient : pass_, careful)
      .run(operands, threads, nullptr, epilogue);
}

}  // namespace tileconv::cpu
