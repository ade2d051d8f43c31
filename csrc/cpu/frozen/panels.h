// The float32 weights and bias of a pointwise or depthwise layer, in panels as wide as the register
// tile. A panel has a row for each input channel or tap, and then one for the bias. That order
// suits every size of input.
#pragma once

#include <span>

#include "cpu/runtime/zeroed_memory.h"
#include "cpu/tile/epilogue.h"

namespace tileconv::cpu {

class Panels {
 public:
  Panels(const Kernels& kernels, const Problem& problem, const Tensors<const void*>& given);

  const Kernels& kernels() const { return kernels_; }
  Index width() const { return width_; }
  Index count() const { return ceil_div(channels_, width_); }
  Range channels(Index panel) const { return block_at(panel, width_, channels_); }
  const float* weights(Index panel) const { return first() + panel * (rows_ + 1) * width_; }
  const float* bias(Index panel) const { return weights(panel) + rows_ * width_; }

  // A pointwise layer's outputs for one panel. Whole vectors are written. `next_panel` is fetched
  // on the way.
  void multiply(Index panel, Index next_panel, const float* input, std::span<const Line> rows,
                float* output, const Finish& finish) const;

 private:
  const float* first() const { return reinterpret_cast<const float*>(memory_.data()); }

  const Kernels& kernels_;
  const Index width_, channels_, rows_;
  const ZeroedMemory memory_;
};

}  // namespace tileconv::cpu
