// The transformed weights of a correlation. For each group, oc_block and ic_block, each point has a
// panel for each output part, whose rows are [tap along the depth][input part][input channel].
#pragma once

#include <vector>

#include "cpu/runtime/threads.h"
#include "cpu/winograd/tiles.h"

namespace tileconv::cpu {

class WinogradWeights {
 public:
  // The layouts are those of the points, whose thin parts the panels follow.
  WinogradWeights(const Job& job, const WinogradTiles& tiles, const PointLayout& input,
                  const PointLayout& output, Index oc_block, Index ic_block);

  // Thin output parts share one panel.
  Index panels() const { return thin_ ? 1 : output_parts_; }
  Index row_stride() const { return row_stride_; }
  Address panel(Address block, Index point, Index panel) const {
    return block + (point * panels() + panel) * panel_stride_;
  }
  // The steps of a kind of point over an ic_block, which may be the short last one.
  const std::vector<StepRun>& steps(int kind, Index inputs) const {
    return steps_[inputs < ic_block_ ? 1 : 0][kind];
  }

  Index staged_elements() const { return staged_.elements; }
  Index block_elements() const { return kPoints * panels() * panel_stride_; }
  // Transforms some channels of one block. The outputs begin at the panels' first column.
  void expand(const View& weights, Index group, Range outputs, Range inputs, Address staging,
              Address block, Index first_row = 0) const;

  Index packed_elements() const {
    return job_.problem.groups * oc_blocks_ * ic_blocks_ * block_elements();
  }
  void pack(const View& weights, Address packed, Team team) const;
  // Where these channels begin.
  Address packed_block(Address packed, Index group, Index output, Index input) const;

  // For few squares, reading the transformed weights would take longer than transforming them. So
  // they are only put in order: for each group, oc_block and ic_block, as `expand` stages them.
  Index ordered_elements() const {
    return job_.problem.groups * oc_blocks_ * ic_blocks_ * ordered_.elements;
  }
  void order(const View& weights, Address ordered, Team team) const;
  // As `expand`, from what `whole` has put in order. It queues the block that follows.
  void expand_ordered(const WinogradWeights& whole, Address ordered, Index group, Range outputs,
                      Range inputs, Address block, PrefetchQueue& queue) const;

 private:
  Region staged_region(const TensorLayout& weights, Index group, Range outputs, Range inputs) const;
  void transform(const Tile& staged, Index outputs, Index inputs, Address block,
                 Index first_row) const;
  Index block_number(Index group, Index output, Index input) const {
    return (group * oc_blocks_ + output / oc_block_) * ic_blocks_ + input / ic_block_;
  }

  const Job& job_;
  const Squares& shape_;
  const Index oc_block_, ic_block_, oc_blocks_, ic_blocks_;
  const bool thin_;
  const Index input_parts_, output_parts_, row_stride_, panel_stride_;
  const TileLayout staged_, ordered_;
  std::array<std::array<std::vector<StepRun>, kPointKinds>, 2> steps_;
};

}  // namespace tileconv::cpu
