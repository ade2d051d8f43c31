#include "cpu/direct/weights.h"

#include <algorithm>

#include "cpu/direct/tiles.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

bool can_read_in_place(const Job& job) {
  const Correlation& correlation = job.correlation;
  const bool rows_are_dense = std::abs(correlation.weights.stride[0]) <= correlation.taps();
  return job.by_position() && job.has_compute_type() && rows_are_dense &&
         volume(correlation.phase_counts()) == 1;
}

TileLayout lay_out(const Job& job, Index groups, Index outputs, Index inputs) {
  const Coordinates& size = job.correlation.weights.size;
  const DType dtype = job.kernels.dtype;
  const bool tap_by_tap =
      volume(job.correlation.phase_counts()) > 1 || input_blocking(job).channel_unit() > 1;
  if (!tap_by_tap) {
    return {job.blocking(), groups, outputs, {inputs, size[1], size[2], size[3]}, dtype};
  }
  // The steps take the channels of a tap in turn, or a phase uses few of the taps. So those
  // channels stay together, and an odd number of them spreads the taps over the cache's sets.
  TileLayout layout(job.blocking(), groups, outputs, {size[1], size[2], size[3], inputs | 1},
                    dtype);
  std::ranges::rotate(layout.stride, layout.stride.begin() + kWidth);
  return layout;
}

}  // namespace

DirectWeights::DirectWeights(const Job& job, Index groups_in_task, Index oc_block, Index ic_block)
    : job_(job),
      oc_block_(oc_block),
      ic_block_(ic_block),
      oc_blocks_(ceil_div(job.correlation.output.channels, oc_block)),
      ic_blocks_(ceil_div(job.correlation.input.channels, ic_block)),
      in_place_(can_read_in_place(job)),
      layout_(in_place_ ? TileLayout(job.blocking(), job.correlation.weights)
                        : lay_out(job, groups_in_task, oc_block, ic_block)),
      block_elements_(ceil_div(job.problem.groups, job.blocking().group_unit()) *
                      layout_.group_stride) {}

Tile DirectWeights::packed_tile(Address packed, Index group, Index output, Index input) const {
  const Index block = output / oc_block_ * ic_blocks_ + input / ic_block_;
  return Tile{layout_, packed + block * block_elements_}.from(group, 0);
}

void DirectWeights::pack(const View& weights, Address packed, Team team) const {
  team = team.for_bytes(packed_elements() * job_.element_bytes());
  Split groups(weights.groups, job_.blocking().group_unit());
  share_out(team.working, oc_blocks_ * ic_blocks_, {&groups});
  for_each_task(oc_blocks_ * ic_blocks_ * groups.pieces(), team, [&](Index task) {
    const Range some = groups[take_digit(task, groups.pieces())];
    const Range inputs = block_at(take_digit(task, ic_blocks_), ic_block_, weights.size[0]);
    const Range outputs = block_at(task, oc_block_, weights.channels);
    load_tile(job_.kernels, weights, weight_region(weights, some, outputs, inputs),
              packed_tile(packed, some.begin, outputs.begin, inputs.begin));
  });
}

Tile DirectWeights::tile(const View& weights, Address packed, Address buffer, Range groups,
                         Range outputs, Range inputs) const {
  if (in_place_) {
    note("weights in place");
    return Tile{layout_, weights.data}.from(groups.begin, outputs.begin, {inputs.begin});
  }
  if (packed) return packed_tile(packed, groups.begin, outputs.begin, inputs.begin);
  const Tile tile{layout_, buffer};
  load_tile(job_.kernels, weights, weight_region(weights, groups, outputs, inputs), tile);
  return tile;
}

}  // namespace tileconv::cpu
