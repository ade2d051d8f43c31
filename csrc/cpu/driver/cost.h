// What the families' estimates are made of. The unit is the time of one vector FMA, called a cycle.
//
// A Cost is a sum of amounts of work, each at its Rate. It keeps them apart, so that
// benchmarks/fit_costs.py can fit the rates to timings.
#pragma once

#include <vector>

#include "core/plan.h"
#include "cpu/driver/job.h"

namespace tileconv::cpu {

struct Rate {
  const char* name;
  double cycles;
};

class Cost {
 public:
  Cost() = default;
  Cost(const Rate& rate) : terms_{{rate.name, rate.cycles, 1}} {}

  double cycles() const;
  const std::vector<CostTerm>& terms() const { return terms_; }  // A rate may have several.

  friend Cost operator+(Cost first, const Cost& second);
  friend Cost operator*(double factor, Cost cost);

 private:
  std::vector<CostTerm> terms_;
};
Cost operator+(Cost first, const Cost& second);
Cost operator*(double factor, Cost cost);

struct Estimate {
  Cost cost;
  bool wastes_scratch = false;        // Then it is the last resort, whatever its cost.
  const UnitKernels* unit = nullptr;  // The job's, if the method runs on it.
};

// For each vector of a register tile, whatever its number of steps.
inline constexpr Rate kFinish{"finish", 4};
// For each vector of weights that is packed.
inline constexpr Rate kPack{"pack", 3};
// For each vector that is staged or stored as it is, or each element where vectors are of no use.
inline constexpr Rate kCopy{"copy", 3};
inline constexpr Rate kElement{"element", 2};

constexpr double real(Index value) { return static_cast<double>(value); }

// What a thread's tiles may take, of a budget that suits an L2 of 1 MiB. Most CPUs with narrower
// vectors have half of that. Planar tiles stay large even there, since short rows cost more.
Index fitted_to_cache(const Job& job, Index bytes);

// A job's blocks of groups, and a tensor's blocks of channels, spare lanes included.
double group_blocks(const Job& job);
double channel_blocks(const Job& job, const TensorLayout& tensor);

// Moving one position between a tensor and a planar tile. Neighbours lie `step` apart.
Cost move_planes(const Job& job, const TensorLayout& tensor, Index step);
// Likewise for a tile in the job's blocks.
Cost move_blocks(const Job& job, const TensorLayout& tensor, Index step);

// Broadcasting an element to a product of so many columns, in aligned loads.
double broadcast_load(const Job& job, double columns);

// How much slower than a full register tile a product of this size is, since its tile loads each
// row and column. The loads are in units of an aligned one.
double fma_slowdown(const Job& job, double rows, double columns, double row_load = 1,
                    double column_load = 1);

}  // namespace tileconv::cpu
