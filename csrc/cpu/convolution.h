// The passes on CPU, with the contract of plan/pass_plan.h. Every function is safe to call from
// several threads at once.
#pragma once

#include "core/plan.h"
#include "core/problem.h"
#include "cpu/kernels/isa.h"
#include "cpu/plan/options.h"
#include "cpu/runtime/pages.h"

namespace tileconv::cpu {

Plan plan(const Problem& problem, Pass pass, const Options& options);

// Each thread keeps its recent plans, since a small pass would take longer to plan than to run.
void run(const Problem& problem, Pass pass, const Operands& operands, const Options& options,
         int threads);

}  // namespace tileconv::cpu
