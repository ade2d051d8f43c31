// The weights of a direct correlation, as its products read them: a tile for each oc_block and
// ic_block. A task packs the one that it needs, or all tasks share all of them.
#pragma once

#include "cpu/driver/job.h"
#include "cpu/runtime/threads.h"

namespace tileconv::cpu {

class DirectWeights {
 public:
  DirectWeights(const Job& job, Index groups_in_task, Index oc_block, Index ic_block);

  // Weights that are only broadcast may be read from their tensor.
  bool in_place() const { return in_place_; }
  const TileLayout& layout() const { return layout_; }  // For the groups of a task.
  Index packed_elements() const {
    return in_place_ ? 0 : oc_blocks_ * ic_blocks_ * block_elements_;
  }

  void pack(const View& weights, Address packed, Team team) const;
  // From the tensor, from `packed` unless that is null, or else packed into `buffer`.
  Tile tile(const View& weights, Address packed, Address buffer, Range groups, Range outputs,
            Range inputs) const;

 private:
  Tile packed_tile(Address packed, Index group, Index output, Index input) const;

  const Job& job_;
  const Index oc_block_, ic_block_, oc_blocks_, ic_blocks_;
  const bool in_place_;
  const TileLayout layout_;
  const Index block_elements_;  // With all groups.
};

}  // namespace tileconv::cpu
