// All that a plan depends on, beside its problem and its pass.
#pragma once

#include <optional>
#include <string>

#include "core/plan.h"
#include "cpu/base/vector_axis.h"
#include "cpu/tile/density.h"

namespace tileconv::cpu {

struct Options {
  Algorithm algorithm = Algorithm::automatic;
  std::optional<Family> family;  // For tests: used wherever it can run the problem.
  std::string isa;               // For tests: one of available_isas(), or empty for default_isa().
  std::optional<VectorAxis> vectors;  // For tests: used wherever the family has them.
  bool non_finite = false;            // No method may spread a NaN or an infinity, nor noise.
  bool corrects = false;  // Both gradients will be given a Correction, if they can take it.
  std::optional<Densities> densities;  // Unless they are given, `run` looks at the data.

  bool operator==(const Options&) const = default;
};

// Along a sequence, noise would leak from the future into the past.
inline bool may_leak(const Options& options, const Problem& problem) {
  return options.algorithm != Algorithm::direct && problem.rank > 1;
}

}  // namespace tileconv::cpu
