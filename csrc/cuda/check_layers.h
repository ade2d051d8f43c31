// The small layers that "auto" runs on a GPU before it trusts that. Between them they launch every
// kernel that a depthwise layer can, but for the stencils of channels_last, which it hands over.
#pragma once

#include <vector>

#include "cuda/stencil_variants.h"

namespace tileconv::cuda {

struct CheckLayer {
  static constexpr Index kBatch = 2, kGroups = 3;
  Index height, width, kernel_height, kernel_width;
  Index stride = 1, pad = 0;  // An axis of one tap has no padding.
  Index dilation = 1, out_channels = 1;
  bool channels_last = false;
};

inline std::vector<CheckLayer> check_layers() {
  // The general depthwise kernels, and then the GEMM at each of its widths.
  std::vector<CheckLayer> layers = {{9, 16, 3, 3, 1, 2, 2},          {10, 13, 4, 4, 3, 1, 1, 2},
                                    {9, 12, 4, 4, 1, 1, 1, 1, true}, {5, 6, 3, 3, 1, 1, 1, 9},
                                    {4, 5, 2, 2, 1, 0, 1, 40},       {3, 4, 2, 2, 1, 0, 1, 100}};
  // Each stencil runs on rows of whole chunks, and on rows that take narrower accesses.
  constexpr std::array<Index, 3> kRaggedWidths = {20, 18, 19};
  std::size_t turn = 0;
  for (const int stride : {1, 2}) {
    for (const auto& [height, width] : kStencilSizes) {
      const Index pad = StencilVariant{.width = width, .stride = stride}.usual_pad();
      for (const Index columns : {Index{32}, kRaggedWidths.at(turn++ % kRaggedWidths.size())}) {
        layers.push_back({height == 1 ? 1 : 11, columns, height, width, stride, pad});
      }
    }
  }
  return layers;
}

}  // namespace tileconv::cuda
