// A Driver is the plan of one Job: its tiles and its tables of offsets. It is made from shapes
// alone and never changes, so it can be kept, and run by several threads at once.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "core/plan.h"
#include "cpu/driver/cost.h"
#include "cpu/driver/job.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/tile/epilogue.h"

namespace tileconv::cpu {

class Driver {
 public:
  explicit Driver(Job job) : job_(std::move(job)) {}
  Driver(const Driver&) = delete;  // Members refer to the job.
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  const Job& job() const { return job_; }
  // Fills in the tiles, the tasks and the bytes.
  virtual Plan describe() const = 0;
  // What its tables of offsets take, where they can be large.
  virtual Index table_bytes() const { return 0; }

  // The weights in the order of the products, for all tasks. None if they are read in place.
  virtual Index packed_elements() const { return 0; }
  virtual void pack(const View& /*weights*/, Address /*packed*/, Team /*team*/) const {}

  // Without `packed`, it packs for itself. False if the data need a method that spreads nothing,
  // as a NaN or an infinity does: the result is then undefined.
  virtual bool run(const Operands& operands, Address packed, Team team) const = 0;
  // For a whole forward pass. A driver that can apply the epilogue tile by tile overrides this.
  virtual bool run_before(const Epilogue& epilogue, const Operands& operands, Address packed,
                          Team team) const;

 protected:
  // Whether all weights may be packed at once in a run, without outgrowing the shared scratch.
  bool may_share_weights() const {
    constexpr Index kMostGrowth = 4;  // By Winograd's transform, or by spare lanes.
    const Index bytes = packed_elements() * job_.element_bytes();
    const Index given = job_.correlation.weights.elements() * job_.element_bytes();
    return bytes > 0 && bytes < std::min(kSharedBytes, kThreadBytes / 2 + kMostGrowth * given);
  }

  const Job job_;
};

// What a family offers the planner for one kind of pass. plan/methods.cpp lists them all.
struct Implementation {
  // Nothing if it can't run the job.
  std::optional<Estimate> (*estimate)(const Job& job);
  std::unique_ptr<Driver> (*plan)(const Job& job);
};

template <class Kind>
std::unique_ptr<Driver> make_driver(const Job& job) {
  return std::make_unique<Kind>(job);
}

}  // namespace tileconv::cpu
