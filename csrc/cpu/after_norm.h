// The passes of a convolution whose x has yet to go through a norm and its activation.
#pragma once

#include "cpu/plan/options.h"
#include "cpu/tile/prologue.h"

namespace tileconv::cpu {

// With the contract of PassPlan::run_after. It keeps its plans as `run` does.
bool run_after(Prologue& prologue, const Problem& problem, Pass pass, const Operands& operands,
               const Options& options, int threads);

}  // namespace tileconv::cpu
