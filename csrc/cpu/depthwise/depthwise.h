// Depthwise layers, by the stencil kernels. Such layers wait for memory, so these
// drivers read and write both usual layouts in place, and get both gradients from one sweep.
//
// They leave out the terms in the padding, which only a NaN or an infinity could tell. So they
// refuse weights, and sums of a weight gradient, that are not finite.
#pragma once

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

// The second also sweeps.
extern const Implementation kStencilCorrelate, kStencilReduce;

std::optional<Estimate> estimate_stencil(const Job& job);

}  // namespace tileconv::cpu
