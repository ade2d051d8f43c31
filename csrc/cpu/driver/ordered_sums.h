// What the weight gradient's families share: who sums which weights over which boxes.
//
// A task sums its share of the weights over one chunk of the boxes, in order. The chunks depend on
// the shape alone and are added in a fixed order, and cutting the shares finer changes no sum. So
// the bits are the same on any number of threads.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

struct WeightShare {
  Range groups, outputs, inputs;
  Range boxes;   // Of its chunk.
  Tile weights;  // Begins at the share.
  Tile bias;     // Null, unless this share also sums the bias gradient.
};

// One thread's state.
class BoxReducer {
 public:
  virtual ~BoxReducer() = default;
  // Adds a box's terms to the weights, which hold nothing yet at Start::zero, and to the bias.
  // Returns what Driver::run does.
  virtual bool add(Index box, const WeightShare& share, Start start) = 0;
};

// What a driver asks for. Its channels are those of the forward pass, whatever the job's pass.
struct Reduction {
  Index boxes = 1;
  Extents taps{};  // In a tile of weights: at least the kernel's.
  Split groups, outputs, inputs;
  BufferSizes buffers{};  // A reducer's. The last one is left for the sums.
  // In their place, if it is given: the buffers for shares of at most these channels.
  std::function<BufferSizes(Index inputs, Index outputs)> buffers_for;
};

// Shares of at most this many channels, and fewer where their sums wouldn't fit a thread's scratch.
void split_weights(const Job& job, Index output_unit, Index most_outputs, Index input_unit,
                   Index most_inputs, Reduction& reduction);

// What it takes, beside those shares, to offer the tasks that are wanted.
Index wanted_chunks(const Job& job, const Reduction& reduction);

class OrderedSums {
 public:
  OrderedSums(const Job& job, const Reduction& reduction);

  Index thread_bytes() const { return scratch_bytes(reduction_.buffers, job_.kernels.dtype); }
  Plan describe(const std::string& boxes) const;

  using MakeReducer =
      std::function<std::unique_ptr<BoxReducer>(const Scratch&, const Reduction& as_cut)>;
  // Writes the gradients of the weights and, unless it is null, the bias.
  bool run(const View& weights, const View& bias, Team team, const MakeReducer& make) const;

 private:
  struct Run;
  class Worker;

  // The sums are a tile of weights, followed by one of biases. Each chunk has all of them. With one
  // chunk, a thread has those of its share.
  struct Sums {
    TileLayout weights, bias;
    Index elements = 0;
  };
  Sums lay_out(Index groups, Index outputs, Index inputs) const;
  Sums fit_to_shares(Reduction& reduction) const;
  void merge_chunks(const Run& run, Team team) const;
  BufferSizes shared_sizes() const { return {chunks_ > 1 ? chunks_ * whole_.elements : 0}; }

  const Job& job_;
  Reduction reduction_;
  const Sums whole_;
  Index chunks_ = 1;
};

// Adds up the vectors at these positions of `tile`, for each block of its groups and channels.
void add_to_bias(const Kernels& kernels, const Tile& tile, const Coordinates& size, Index groups,
                 Index channels, const Tile& bias);

}  // namespace tileconv::cpu
