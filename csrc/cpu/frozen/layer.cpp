#include "cpu/frozen/layer.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <set>

#include "cpu/frozen/memory.h"
#include "cpu/kernels/isa.h"
#include "cpu/plan/pass_plan.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

constexpr std::size_t kMostPlans = 16;
// Most sizes share one order of the weights, but small maps want another than large ones.
constexpr std::size_t kMostPackings = 3;

struct Planned {
  Problem problem;
  Pass pass;
  Options options;
  std::shared_ptr<const PassPlan> plan;  // Both are null if the panels serve.
  std::shared_ptr<const PackedWeights> weights;
};

}  // namespace

class FrozenLayer::Kept {
 public:
  const Panels& panels(const Kernels& kernels, const FrozenPass& pass) {
    const std::scoped_lock lock(mutex_);
    if (!panels_) {
      note("weights packed");
      panels_.emplace(kernels, pass.problem, pass.operands.read);
    }
    return *panels_;
  }

  // A copy, which another thread's call can't take away.
  Planned planned(const Kernels& kernels, const FrozenPass& pass, const Options& options,
                  int threads) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(plans_, [&](const Planned& kept) {
      return kept.problem == pass.problem && kept.pass == pass.pass && kept.options == options;
    });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
      return plans_.front();
    }
    auto plan =
        std::make_shared<const PassPlan>(pass.problem, pass.pass, options, Weights::constant);
    // A plan stages and transforms, for few positions, with more stalls than its estimate allows
    // for.
    constexpr double kMargin = 1.15;
    if (!options.family && dense_cycles(kernels, pass) < kMargin * plan->cycles()) plan = nullptr;
    auto weights = plan ? packed(*plan, pass, threads) : nullptr;
    plans_.push_front({pass.problem, pass.pass, options, std::move(plan), std::move(weights)});
    while (plans_.size() > kMostPlans || packings() > kMostPackings) plans_.pop_back();
    return plans_.front();
  }

 private:
  std::shared_ptr<const PackedWeights> packed(const PassPlan& plan, const FrozenPass& pass,
                                              int threads) const {
    note("weights packed");
    auto weights = std::make_shared<const PackedWeights>(plan.pack(pass.operands.read.w, threads));
    const auto same = std::ranges::find_if(
        plans_, [&](const Planned& kept) { return kept.weights && *kept.weights == *weights; });
    return same != plans_.end() ? same->weights : weights;
  }

  std::size_t packings() const {
    std::set<const PackedWeights*> distinct;
    for (const Planned& kept : plans_) distinct.insert(kept.weights.get());
    if (panels_) distinct.insert(nullptr);  // They stay, even when no plan needs them.
    return distinct.size();
  }

  const KeepingMemory keeping_;
  std::mutex mutex_;
  std::optional<Panels> panels_;
  std::list<Planned> plans_;  // The latest first.
};

FrozenLayer::FrozenLayer() : kept_(std::make_unique<Kept>()) {}
FrozenLayer::~FrozenLayer() = default;

void FrozenLayer::run(const FrozenPass& pass, const Options& options, int threads) {
  const Kernels& kernels = kernels_for(options.isa, pass.problem.dtype);
  if (suits_pointwise(kernels, pass))
    return run_dense(kept_->panels(kernels, pass), pass, Team(threads));
  if (suits_depthwise(kernels, pass))
    return run_depthwise(kept_->panels(kernels, pass), pass, nullptr, Team(threads));
  const Planned planned = kept_->planned(kernels, pass, options, threads);
  if (!planned.plan) return run_dense(kept_->panels(kernels, pass), pass, Team(threads));
  const Epilogue epilogue(kernels, pass.activation, pass.residual);
  planned.plan->run(pass.operands, threads, planned.weights.get(),
                    epilogue.empty() ? nullptr : &epilogue);
}

bool FrozenLayer::run_expansion(FrozenLayer& pointwise, const FrozenPass& expansion,
                                const FrozenPass& pass, const Options& options, int threads) {
  const Kernels& kernels = kernels_for(options.isa, pass.problem.dtype);
  if (!suits_pointwise(kernels, expansion) || !suits_depthwise(kernels, pass)) return false;
  const Expansion first{pointwise.kept_->panels(kernels, expansion), expansion};
  run_depthwise(kept_->panels(kernels, pass), pass, &first, Team(threads));
  return true;
}

Index frozen_weight_bytes() { return ZeroedMemory::held_bytes(); }

}  // namespace tileconv::cpu
