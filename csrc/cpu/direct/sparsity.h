// When the direct method skips the zeros of what it broadcasts, as a ReLU leaves them.
#pragma once

#include <optional>

#include "cpu/driver/cost.h"

namespace tileconv::cpu {

// By default, for a product that skips nothing.
struct Sparsity {
  Zeros zeros = Zeros::multiplied;
  std::optional<Index> block;  // The channels that it multiplies at once.
  Cost fma;                    // For each of its FMAs, skipped or not.

  Cost fma_or(const Cost& dense) const { return block ? fma : dense; }
};

// Of a product that broadcasts `sparse`, and whose vectors run across the channels of `other`. It
// skips where it can, and where that pays.
Sparsity sparsity_of(const Job& job, Zeros zeros, const TensorLayout& sparse, int density,
                     const TensorLayout& other);
// Of the job's correlation, or of its weight gradient.
Sparsity sparsity_of(const Job& job);

// If not, a product's result can't be streamed.
inline bool stores_once(Zeros zeros, Index steps) {
  return zeros == Zeros::multiplied || steps <= kSparseSteps;
}

}  // namespace tileconv::cpu
