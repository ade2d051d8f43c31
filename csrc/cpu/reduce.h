// What the weight gradient's families share: who sums which weights over which boxes.
//
// A task sums a piece of the weights over one chunk of the boxes, in order. The chunks depend on
// the shape alone and are added in a fixed order, and cutting the weights finer changes no sum. So
// the bits are the same on any number of threads.
#pragma once

#include <functional>
#include <memory>

#include "cpu/grid.h"
#include "cpu/job.h"
#include "cpu/scratch.h"

namespace tileconv::cpu {

struct WeightPiece {
  Range groups, outputs, inputs;
  Tile weights;  // Begins at the piece.
  Tile bias;     // Null, unless this piece also sums the bias gradient.
};

// One thread's state.
class BoxReducer {
 public:
  virtual ~BoxReducer() = default;
  // Adds a box's terms to the weights, which hold nothing yet at Start::zero, and to the bias.
  // Returns what Driver::run does.
  virtual bool add(Index box, const WeightPiece& piece, Start start) = 0;
};

struct Reduction {
  Index boxes = 1;
  Extents taps{};  // In a tile of weights: at least the kernel's.
  Split groups, outputs, inputs;
  BufferSizes buffers{};  // A reducer's. The last one is left for the sums.
};

// Pieces of at most this many channels, and fewer where their sums wouldn't fit a thread's scratch.
void split_weights(const Job& job, Index output_unit, Index most_outputs, Index input_unit,
                   Index most_inputs, Reduction& reduction);

// What it takes, beside those pieces, to offer the tasks that are wanted.
Index wanted_chunks(const Job& job, const Reduction& reduction);

Index reducer_bytes(const Job& job, const Reduction& reduction);
Plan describe_reduction(const Job& job, const Reduction& reduction);

using MakeReducer = std::function<std::unique_ptr<BoxReducer>(const Scratch&)>;
bool run_reduction(const Job& job, Reduction reduction, int threads, const MakeReducer& make);

// Adds up the vectors at these positions of `tile`, for each block of its groups and channels.
void add_to_bias(const Kernels& kernels, const Tile& tile, const Coordinates& size, Index groups,
                 Index channels, const Tile& bias);

}  // namespace tileconv::cpu
