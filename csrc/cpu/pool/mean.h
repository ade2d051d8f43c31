// The mean along one axis of a dense tensor. The order of its sums depends on the shape alone.
#pragma once

#include "core/problem.h"
#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

// From [outer][length][inner] to [outer][inner]. No size is zero.
struct Mean {
  DType dtype = DType::float32;
  Index outer = 1, length = 1, inner = 1;
};

void take_mean(const Kernels& kernels, const Mean& mean, const void* input, void* output,
               int threads);

}  // namespace tileconv::cpu
