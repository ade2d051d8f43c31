// Plan, pack, run. A PassPlan is made from shapes alone, holds no data, and never changes. So it
// can be kept, and run by several threads at once.
//
// The caller has checked the problem. Any size may be 0, and every element of a result is written.
// A result must not overlap itself or an input. Scratch that can't be had throws std::bad_alloc.
#pragma once

#include <memory>
#include <vector>

#include "cpu/driver/fusing_driver.h"
#include "cpu/plan/planner.h"
#include "cpu/plan/subproblem.h"
#include "cpu/runtime/zeroed_memory.h"

namespace tileconv::cpu {

// The weights of a forward pass or an input gradient, as the products of one plan read them.
using PackedWeights = ZeroedMemory;

class PassPlan {
 public:
  PassPlan(const Problem& problem, Pass pass, const Options& options,
           Weights weights = Weights::changing);

  Plan describe() const;
  bool sweeps() const {
    return !stages_.empty() && stages_[0][0].method->primitive == Primitive::sweep;
  }
  double cycles() const;                            // The estimate.
  Index held_bytes() const { return held_bytes_; }  // About.

  PackedWeights pack(const void* w, int threads) const;
  // `packed` spares it the packing. It must come from this plan, and the operands' weights.
  // An epilogue is for a forward pass or an input gradient whose result is dense.
  void run(const Operands& operands, int threads, const PackedWeights* packed = nullptr,
           const Epilogue* epilogue = nullptr) const;
  Fusible fusible() const;
  // A forward pass or both gradients, with at least one part that is fusible, and no other. False
  // if it met a NaN or an infinity: the results are then undefined.
  bool run_fused(const Fusion& fusion, const Operands& operands, int threads) const;

 private:
  struct Subpass {
    const Method* method;
    std::shared_ptr<const Driver> driver;  // Subproblems that are alike share one.
    ChannelMap channels;
    Index x_offset, w_offset;
    bool exchanges_x_and_y;
    Index packed_offset;  // In bytes.
  };

  Job job_of(const Problem& problem, Pass pass) const;
  void add_pass(const Problem& problem, Pass pass);
  double cycles_of(const Rewrite& rewrite) const;
  void add_stage(const std::vector<Subproblem>& stage);
  void add_both_gradients();
  bool run_subpass(const Subpass& subpass, Operands operands, const PackedWeights* packed,
                   Team team, const Fusion* fusion, const Epilogue* epilogue) const;

  const Problem problem_;
  const Pass pass_;
  const Options options_;
  const Weights weights_;
  std::vector<std::vector<Subpass>> stages_;
  Index packed_bytes_ = 0, held_bytes_ = 0;
  bool fills_x_ = false, fills_weights_ = false;  // Before the stages, which leave gaps there.
};

}  // namespace tileconv::cpu
