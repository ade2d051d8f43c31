// The stencils: depthwise kernels whose size and stride are fixed at compile time.
//
// A thread owns a strip of y's columns and walks down the rows, a turn for each row of y. It reads
// each row of the source once, and keeps in registers all the rows of results that it adds to. In
// 1-D, the images of the batch take the place of rows.
#pragma once

#include <array>
#include <utility>

#include "cuda/elements.h"

namespace tileconv::cuda {

// The turns whose rows are staged together.
inline constexpr int kTurnsPerStep = 4;

struct StencilVariant {
  // An input gradient at stride 1 is a forward pass with its taps reversed.
  Pass pass = Pass::forward;
  DType dtype = DType::float32;
  bool channels_last = false;
  int height = 0, width = 0, stride = 0;

  bool operator==(const StencilVariant&) const = default;

  // Whether the source, which has the halo, is y and not x.
  constexpr bool transposes() const { return pass == Pass::input_gradient; }
  constexpr int row_stride() const { return height == 1 ? 1 : stride; }
  // The turns that share a row of x.
  constexpr int depth() const { return (height + row_stride() - 1) / row_stride(); }
  // A thread's channels, and its columns of y.
  constexpr int channels() const { return channels_last ? 2 : 1; }
  constexpr int strip() const {
    if (channels_last) return transposes() && height == 7 ? 2 : 4;  // Or the sums would spill.
    return stride == 1 ? chunk_size(dtype) : 8;
  }
  // As many as take 2 KB of a row of x.
  constexpr int threads() const {
    const int bytes = strip() * channels() * stride * static_cast<int>(element_bytes(dtype));
    return 2048 / bytes;
  }
  // From one thread's columns to the next one's, in the source and in the other tensor.
  constexpr int source_strip() const { return strip() * (transposes() ? 1 : stride); }
  constexpr int other_strip() const { return strip() * (transposes() ? stride : 1); }
  constexpr int source_rows() const { return transposes() ? 1 : row_stride(); }
  constexpr int other_rows() const { return transposes() ? row_stride() : 1; }

  // The channels that lie together in a tile: in channels_last, a sector's worth.
  constexpr int grain() const { return channels_last ? 2 * chunk_size(dtype) : 1; }
  // The unused columns after each strip of a tile, which part the banks of neighbouring strips.
  constexpr int gap(int columns) const {
    if (channels_last) return 1;
    return columns > 2 * chunk_size(dtype) ? chunk_size(dtype) : 0;
  }

  // With this padding, tiles start on a chunk. Any other takes narrower accesses. An even kernel
  // at stride 1 is mostly causal.
  constexpr int usual_pad() const {
    return width % 2 == 0 && stride == 1 ? width - 1 : (width - 1) / 2;
  }
  // The source's columns that a thread reads: those before its own, and all of them.
  constexpr int reach_back() const {
    return transposes() ? (width - 1 - usual_pad()) / stride : usual_pad();
  }
  constexpr int window() const {
    return transposes() ? reach_back() + (other_strip() - 1 + usual_pad()) / stride + 1
                        : source_strip() - stride + width;
  }
  // The unused columns from the start of a chunk to the window.
  constexpr int lead() const {
    return channels_last || reach_back() == 0 ? 0 : chunk_size(dtype) - reach_back();
  }
};

struct KernelSize {
  int height, width;
};
inline constexpr std::array<KernelSize, 6> kStencilSizes = {
    {{3, 3}, {5, 5}, {7, 7}, {1, 2}, {1, 3}, {1, 4}}};

// Every variant that is compiled. float64 is left to the general kernels.
inline constexpr auto kStencilVariants = [] {
  constexpr std::array kTypes = {DType::float32, DType::bfloat16, DType::float16};
  constexpr std::array<std::pair<Pass, int>, 5> kPassesAndStrides = {{{Pass::forward, 1},
                                                                      {Pass::forward, 2},
                                                                      {Pass::input_gradient, 2},
                                                                      {Pass::weight_gradient, 1},
                                                                      {Pass::weight_gradient, 2}}};
  std::array<StencilVariant, kPassesAndStrides.size() * kTypes.size() * 2 * kStencilSizes.size()>
      variants;
  std::size_t count = 0;
  for (const auto& [pass, stride] : kPassesAndStrides) {
    for (const DType dtype : kTypes) {
      for (const bool channels_last : {false, true}) {
        for (const KernelSize& size : kStencilSizes) {
          variants.at(count++) = {pass, dtype, channels_last, size.height, size.width, stride};
        }
      }
    }
  }
  return variants;
}();

}  // namespace tileconv::cuda
