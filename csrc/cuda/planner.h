// Which family runs a problem. planner.cpp also holds plan().
#pragma once

#include "cuda/convolution.h"

namespace tileconv::cuda {

// If so, the depthwise family is asked first, and the GEMM takes what it declines.
bool prefers_depthwise(const Problem& problem, const Options& options);

}  // namespace tileconv::cuda
