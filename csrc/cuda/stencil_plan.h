// A stencil's pass as plain values: the tiles of a block, and their place in shared memory.
//
// A block takes some channels, some strips and a band of rows, in one image after another. The
// source is the tensor that it reads with a halo. The other one is the result, or y in a weight
// gradient. A tile holds one step's rows of either, in the tensor's own type.
//
// A row lies as [grain][column][channel of the grain], so its columns are a constant apart. The
// threads are in the same order, with strips for columns.
#pragma once

#include <optional>

#include "cuda/divisor.h"
#include "cuda/partial_sums.h"
#include "cuda/stencil_variants.h"

namespace tileconv::cuda {

// Several blocks fit an H100's multiprocessor, and one fits the 64 KB of sm_75.
inline constexpr int kStencilSharedBytes = 56 * 1024;

// A step from one element to another, in bytes.
struct Pitch {
  int global = 0, shared = 0;
};

// Only the place where a thread starts takes 64 bits.
struct StencilTile {
  const void* data = nullptr;
  Index image_bytes = 0;
  int next_image = 0;  // The same, if a block takes several images.
  Pitch row;
  int channel_bytes = 0, column_bytes = 0;  // In the tensor.
  int grain_bytes = 0;                      // In shared memory.
  int rows = 0, columns = 0;                // Of the tensor.
  int first_row = 0, first_column = 0;      // Of the first tile. They may lie in the padding.
  int width = 0;
  int at = 0, buffer_bytes = 0;

  // A row moves in pieces of `access` elements. Neighbouring lanes take those of one run, which is
  // a channel or, if `along_channels`, a column. The threads form a rectangle that spans all
  // channels or all columns, and hops along the other axis.
  bool along_channels = false;
  int access = 1;
  IntDivisor threads_across;
  int threads_down = 0;
  int hop_channels = 0, hop_columns = 0;  // One of them is 0.
  Pitch hop;  // Its shared part leaves out the columns, if those have gaps.
};

struct StencilPlan {
  StencilVariant variant;
  StencilTile source, other;
  const void* w = nullptr;
  const void* bias = nullptr;
  Index first_tap = 0;  // Its offset in w.
  int w_channel = 0, w_row = 0, w_column = 0;

  int channels = 0, images = 0;
  int turns = 0;  // That finish rows of results, in one image.
  int tile_channels = 0, band_turns = 0, block_images = 0;
  IntDivisor strips;
  // The digits of a block's index. All but the first make up a weight gradient's split.
  IntDivisor channel_tiles, column_tiles, bands;
  int input_bytes = 0;  // The buffers that are read, which come first.
  int shared_bytes = 0;
  Index blocks = 0;
  PartialSums sums;
};

// A weight gradient's threads at last exchange their sums, as [tap or bias][channel][thread].
constexpr int exchange_pitch(const StencilVariant& variant) { return variant.threads() + 1; }

// Nothing unless a variant fits the problem, and an int its sizes and the offsets within a tile.
// The pointers decide the width of accesses alone, and never the order of a sum.
std::optional<StencilPlan> plan_stencil(const Problem& problem, Pass pass, const void* x,
                                        const void* y);

}  // namespace tileconv::cuda
