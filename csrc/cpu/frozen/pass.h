// One call of a frozen layer, and the two kinds of layer that have drivers of their own.
#pragma once

#include "cpu/frozen/panels.h"

namespace tileconv::cpu {

// The result is dense and has its channels side by side, and so has the residual, if there is one.
// In a 16-bit type there is neither a residual nor an activation.
struct FrozenPass {
  Problem problem;
  Pass pass = Pass::forward;  // Or an input gradient, which is a transposed convolution.
  Operands operands;
  Activation activation;
  const void* residual = nullptr;
};

// For these, no plan is faster than `run_dense`.
bool suits_pointwise(const Kernels& kernels, const FrozenPass& pass);
// Whether it reads each element of the residual before it writes that of the result.
bool may_overwrite_residual(const Kernels& kernels, const FrozenPass& pass);
// To compare with a plan's. Infinite if it can't run the pass.
double dense_cycles(const Kernels& kernels, const FrozenPass& pass);
void run_dense(const Panels& panels, const FrozenPass& pass, Team team);

// A pointwise layer whose result is the input of a depthwise one. It is computed strip by strip,
// and never written out.
struct Expansion {
  const Panels& panels;
  const FrozenPass& pass;
};

bool suits_depthwise(const Kernels& kernels, const FrozenPass& pass);
// `expansion` may be null.
void run_depthwise(const Panels& panels, const FrozenPass& pass, const Expansion* expansion,
                   Team team);

}  // namespace tileconv::cpu
