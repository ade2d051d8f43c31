// Layer norm over the rows of a dense matrix that is not empty.
#pragma once

#include "cpu/norm/channel_passes.h"

namespace tileconv::cpu {

struct LayerNorm {
  DType dtype;
  Index rows, length;
  Address weight, bias;  // May be null.
  double eps;
  void* statistics;  // kLayerStatistics for each row, in the compute type.

  void forward(const void* x, void* result, const Execution& execution) const;
  // The gradients that are not wanted are null.
  void backward(const void* x, const void* grad, void* x_grad, Address weight_grad,
                Address bias_grad, const Execution& execution) const;
};

}  // namespace tileconv::cpu
