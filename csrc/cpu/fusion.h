// The passes of a convolution that does part of the work of the norms beside it. These have the
// contracts of PassPlan's, and keep their plans as `run` does.
#pragma once

#include "cpu/driver/fusing_driver.h"
#include "cpu/plan/options.h"

namespace tileconv::cpu {

// As `run` completes them. x is looked at through the prologue, if there is one.
Options with_densities(Options options, const Problem& problem, Pass pass,
                       const Tensors<const void*>& read, const Prologue* prologue);

Fusible fusible(const Problem& problem, Pass pass, const Options& options);

bool run_fused(const Fusion& fusion, const Problem& problem, Pass pass, const Operands& operands,
               const Options& options, int threads);

}  // namespace tileconv::cpu
