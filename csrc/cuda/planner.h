// Which family runs a problem. planner.cpp also holds plan().
#pragma once

#include "cuda/convolution.h"
#include "cuda/stencil_plan.h"

namespace tileconv::cuda {

// If so, the depthwise family is asked first, and the GEMM takes what it declines.
bool prefers_depthwise(const Problem& problem, const Options& options);

// The stencils are asked before both.
std::optional<StencilPlan> choose_stencil(const Problem& problem, Pass pass, const void* x,
                                          const void* y, const Options& options);

}  // namespace tileconv::cuda
