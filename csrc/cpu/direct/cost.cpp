#include <algorithm>

#include "cpu/direct/direct.h"
#include "cpu/direct/padding_regions.h"
#include "cpu/direct/sparsity.h"
#include "cpu/direct/tiles.h"

namespace tileconv::cpu {
namespace {

constexpr Rate kFma{"fma", 1};
constexpr Rate kSlidingFma{"sliding_fma", 1.25};
constexpr Rate kPositionsFma{"positions_fma", 1.02};
// With vectors across positions, each box of a weight gradient adds up the lanes of every sum.
constexpr Rate kAddLanes{"add_lanes", 12};
// For each vector of weights, or of their gradient. They are too many for L2 where this matters.
constexpr Rate kPackFromMemory{"pack_from_memory", 14};
// For each vector that a pointwise layer transposes, where it could have read it in place. Its
// products are too short to hide the wait for memory.
constexpr Rate kUnhiddenRead{"unhidden_read", 7};
constexpr Rate kCopySetUp{"copy_set_up", 700};
// In aligned loads: an unaligned vector, and one that streams from L2, as both operands of such a
// weight gradient do.
constexpr double kUnalignedLoad = 1.7;
constexpr double kStreamedLoad = 2.8;
// A tile of many planes holds few positions.
constexpr double kTileElements = 21e3;

Cost stage_one_input(const Job& job) {
  const Correlation& correlation = job.correlation;
  const TensorLayout& input = correlation.input;
  const double elements = real(input.groups * input.channels);
  if (job.vectors == VectorAxis::groups) return move_blocks(job, input, 1);
  if (job.by_position()) {
    // With many taps, too few channels are staged at once to fill a transposition.
    const bool gathers =
        input.channels_last() && correlation.taps() * job.kernels.lanes > kBlockSteps;
    if (gathers) return elements * kElement;
    const Cost move = move_planes(job, input, correlation.axes[2].stride());
    const bool is_needless = correlation.pointwise() && !correlation.planar() &&
                             job.has_compute_type() && job.pass != Pass::weight_gradient;
    return is_needless ? move + elements / real(job.kernels.lanes) * kUnhiddenRead : move;
  }
  if (!input.channels_last()) return move_planes(job, input, 1);
  return elements / real(job.kernels.lanes) * kCopy;
}

// With vectors across positions, each tile takes a copy for each residue of the strides.
double count_copies(const Job& job, double inputs) {
  if (!job.by_position()) return 0;
  const TensorLayout& input = job.correlation.input;
  double residues = 1;
  for (const PhasedAxis& axis : job.correlation.axes) residues *= real(axis.residues);
  return residues *
         std::max(1.0, inputs * real(input.groups * input.channels) / (2 * kTileElements));
}

// For one block of output channels, like the next.
Cost products_in_blocks(const Job& job, bool reduces) {
  const Correlation& correlation = job.correlation;
  const double positions = real(volume(correlation.extents()));
  const double terms = real(correlation.input.channels * correlation.taps());
  const double outputs = channel_blocks(job, correlation.output);
  const double rows = reduces ? std::max(1.0, terms) : positions;
  const bool slides =
      job.vectors == VectorAxis::groups && outputs == 1 && correlation.axes[2].dense();
  // A lone column's rows stream from L2.
  const double row_load = job.vectors == VectorAxis::channels ? broadcast_load(job, outputs)
                          : outputs == 1                      ? kStreamedLoad
                                                              : 1;
  const Cost fma = sparsity_of(job).fma_or(
      slides ? kSlidingFma : fma_slowdown(job, rows, outputs, row_load) * kFma);
  return positions * terms * choose_padding_axes(job).share * fma +
         rows * real(volume(correlation.phase_counts())) * kFinish + terms * kPackFromMemory;
}

Cost products_by_position(const Job& job, bool reduces) {
  const Correlation& correlation = job.correlation;
  const Index lanes = job.kernels.lanes;
  const Coordinates extents = correlation.extents();
  const double terms = real(correlation.input.channels * correlation.taps());
  const double phases = real(volume(correlation.phase_counts()));
  const double outputs = real(correlation.output.channels);
  // The vectors cover all rows, and may run on through the halos between them.
  const double rows = real(volume(extents) / extents[kWidth]);
  const double pitch = real(AxisHalo::size_at_most(correlation.axes[2], extents[kWidth], true));
  const double vectors =
      std::min(rows * real(ceil_div(extents[kWidth], lanes)), rows * pitch / real(lanes) + 1);
  const double planes = real(correlation.input.channels + correlation.output.channels) * phases *
                        real(correlation.axes[1].stride() * correlation.axes[2].stride());
  const double box = std::min(real(volume(extents)), kTileElements / planes);
  const double in_box = std::max(1.0, box / real(lanes));
  if (reduces) {
    const double slowdown =
        fma_slowdown(job, std::max(1.0, terms), outputs, kStreamedLoad, kStreamedLoad);
    return vectors * terms * (slowdown * kPositionsFma + 1 / in_box * kAddLanes);
  }
  const double load = correlation.axes[2].taps > 1 ? kUnalignedLoad : 1;
  // The steps take the taps of a channel in turn, so they gather weights that are interleaved.
  const bool gathers = std::abs(correlation.weights.stride[0]) < correlation.taps();
  return terms * (gathers ? 3 * kElement : 1 / real(2 * lanes) * kPackFromMemory) +
         vectors * (terms * fma_slowdown(job, outputs, in_box, 1, load) * kPositionsFma +
                    phases * kFinish);
}

// The smallest tile has every tap for a block of channels. With a huge kernel and few channels, its
// spare lanes would take many times the weights.
bool wastes_scratch(const Job& job) {
  const TensorLayout& weights = job.correlation.weights;
  const Index block = job.blocking().width * input_blocking(job).channel_unit();
  return block > weights.groups * weights.channels * weights.size[0] &&
         block * job.correlation.taps() * job.element_bytes() > kThreadBytes / 4;
}

}  // namespace

Cost direct_products(const Job& job, bool reduces) {
  return group_blocks(job) * channel_blocks(job, job.correlation.output) *
         (job.by_position() ? products_by_position(job, reduces)
                            : products_in_blocks(job, reduces));
}

Cost direct_staging(const Job& job) {
  const Correlation& correlation = job.correlation;
  const TensorLayout& output = correlation.output;
  const Coordinates halo =
      Halo::size_at_most(correlation, correlation.extents(), job.by_position());
  const double inputs = real(halo[0]) * real(halo[1]) * real(halo[2]) * real(halo[3]);
  const Cost move_output = job.by_position()
                               ? move_planes(job, output, correlation.axes[2].phase_count())
                               : move_blocks(job, output, 1);
  return inputs * stage_one_input(job) + count_copies(job, inputs) * kCopySetUp +
         real(volume(output.size)) * move_output;
}

std::optional<Estimate> estimate_direct(const Job& job) {
  return Estimate{direct_products(job, job.pass == Pass::weight_gradient) + direct_staging(job),
                  wastes_scratch(job)};
}

}  // namespace tileconv::cpu
