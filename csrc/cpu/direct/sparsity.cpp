#include "cpu/direct/sparsity.h"

#include <algorithm>

#include "cpu/direct/padding_regions.h"
#include "cpu/direct/tiles.h"

namespace tileconv::cpu {
namespace {

constexpr Rate kTakenTerm{"sparse_taken", 1};
constexpr Rate kAnyTerm{"sparse_any", 0.03};
// For each vector: of b that is copied into a panel, and of c that a panel adds to.
constexpr Rate kPanelCopy{"sparse_panel", 5};
constexpr Rate kPanelSum{"sparse_sum", 4};
constexpr Index kRowsOfTile = 200;  // About the most.
// The many loads suffer most from whatever else runs on a core, so a small gain isn't sought.
constexpr double kDearest = 0.95;

}  // namespace

Sparsity sparsity_of(const Job& job, Zeros zeros, const TensorLayout& sparse, int density,
                     const TensorLayout& other) {
  const Index lanes = job.kernels.lanes;
  const bool paired = zeros == Zeros::along_rows;
  const Index most_columns = paired ? job.kernels.paired_columns : job.kernels.sparse_columns;
  if (density == kDense || most_columns == 0 || job.vectors != VectorAxis::channels ||
      job.correlation.planar() || sparse.channels % lanes != 0) {
    return {};
  }
  const Split blocks(other.channels, lanes, most_columns * lanes);
  const double columns = channel_blocks(job, other) / real(blocks.pieces());
  // A term of one row loads its factor too. With few columns, it waits as long for the last term.
  const double alone = real(job.kernels.sparse_columns + 1) / columns;
  const double taken = real(density) / real(kDense), shared = paired ? taken : 0;
  const Index positions = volume(job.correlation.extents());
  const Index terms = std::clamp<Index>(sparse.channels * job.correlation.taps(), 1, kBlockSteps);
  const PaddingChoice padding = choose_padding_axes(job);
  const Index rows = paired ? ceil_div(terms, padding.products) : positions;
  const Cost overhead = kAnyTerm + 1 / real(std::min(rows, kRowsOfTile)) * kPanelCopy +
                        1 / real(std::min(paired ? positions : terms, kSparseSteps)) * kPanelSum;
  // A correlation has that overhead for its padding too.
  const Cost fma = taken * (shared + (1 - shared) * alone) * kTakenTerm +
                   (paired ? 1 : 1 / padding.share) * overhead;
  if (fma.cycles() > kDearest) return {};
  return {zeros, round_up(blocks.largest(), lanes), fma};
}

Sparsity sparsity_of(const Job& job) {
  const bool reduces = job.pass == Pass::weight_gradient;
  return sparsity_of(job, reduces ? Zeros::along_rows : Zeros::along_steps, job.correlation.input,
                     reduces || job.pass == Pass::forward ? job.densities.x : job.densities.y,
                     job.correlation.output);
}

}  // namespace tileconv::cpu
