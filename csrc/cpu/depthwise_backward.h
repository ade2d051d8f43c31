// Both gradients of a depthwise layer in one sweep. Such a layer waits for memory, and this reads
// the output's gradient once instead of twice.
#pragma once

#include "cpu/job.h"

namespace tileconv::cpu {

// Whether the sweep can run a problem: unit strides, a kernel along every axis that has a length,
// and an output that one tap covers and that is not much smaller than the input.
bool sweeps_at_once(const Problem& problem);

// `job` is the input gradient's, with lanes across groups, but its `output` is the layer's input
// and its `weights` and `bias` receive their gradients. Returns what Driver::run does.
bool run_depthwise_backward(const Job& job, const View& weights, const View& input_gradient,
                            int threads);

}  // namespace tileconv::cpu
