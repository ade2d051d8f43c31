// The float32 weights and bias of a dense or depthwise layer, in panels as wide as the register
// tile. A panel has a row for each tap and each of its input channels, and then one for the bias.
// That order suits every size of input.
#pragma once

#include <span>

#include "cpu/runtime/zeroed_memory.h"
#include "cpu/tile/epilogue.h"

namespace tileconv::cpu {

inline constexpr Index kWholeWindow[] = {0};

// What some outputs read. Each window is cut into equal runs, whose elements are neighbours.
struct Windows {
  const float* input;
  std::span<const Line> rows;                  // Where each begins, and where its outputs go.
  std::span<const Index> runs = kWholeWindow;  // Where those begin within it.
};

class Panels {
 public:
  // Of one product: rounding errors grow with the length of a sum. Further ones add to the output.
  static constexpr Index kMostSteps = 576;

  Panels(const Kernels& kernels, const Problem& problem, const Tensors<const void*>& given);

  const Kernels& kernels() const { return kernels_; }
  Index width() const { return width_; }
  Index count() const { return ceil_div(channels_, width_); }
  Range channels(Index panel) const { return block_at(panel, width_, channels_); }
  const float* weights(Index panel) const { return first() + panel * (rows_ + 1) * width_; }
  const float* bias(Index panel) const { return weights(panel) + rows_ * width_; }

  // A dense layer's outputs for one panel. Whole vectors are written. The next panel is fetched on
  // the way, or else the first.
  void multiply(Index panel, const Windows& windows, float* output, const Finish& finish,
                Prefetch* prefetch = nullptr) const;

 private:
  const float* first() const { return reinterpret_cast<const float*>(memory_.data()); }

  const Kernels& kernels_;
  const Index width_, channels_, rows_;
  const ZeroedMemory memory_;
};

}  // namespace tileconv::cpu
