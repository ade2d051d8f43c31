#include "cpu/cost.h"

#include <algorithm>

#include "cpu/direct_tiles.h"
#include "cpu/halo.h"
#include "cpu/winograd_points.h"
#include "cpu/zones.h"

namespace tileconv::cpu {
namespace {

// The figures are fitted to timings of every choice, on some hundred layers.

// For each vector that is staged or stored, or each element where vectors are of no use.
constexpr double kCopyCycles = 3;
constexpr double kTransposeCycles = 7;
constexpr double kZipCycles = 5;
constexpr double kElementCycles = 2;
// For each row of a planar tile.
constexpr double kRowCycles = 4;
// For each vector of weights that is packed.
constexpr double kPackCycles = 3;
// For each vector of a register tile, whatever its number of steps.
constexpr double kFinishCycles = 4;
// An FMA under a sliding window, where 1 stands for those of a full register tile.
constexpr double kSlidingCycles = 1.25;
// An unaligned vector, in aligned loads.
constexpr double kUnalignedLoad = 1.7;
// With lanes across positions: both operands of a weight gradient stream from L2, each box adds up
// the lanes of every sum, and a tile of many planes holds few positions.
constexpr double kStreamedLoad = 2.8;
constexpr double kAddLanesCycles = 12;
constexpr double kTileElements = 21e3;
constexpr double kPositionsPenalty = 1.02;
// For each square of vectors.
constexpr double kInputTransformCycles = 320;
constexpr double kOutputTransformCycles = 175;
constexpr double kWeightTransformCycles = 295;
// Winograd's operands come from further out in the cache than a direct tile's.
constexpr double kWinogradPenalty = 1.3;
constexpr double kWinogradGroupsPenalty = 1.5;
constexpr double kWinogradDepthHalo = 1.8;
constexpr double kWinogradSquaresInBox = 64;
constexpr double kWinogradSetUpCycles = 2000;

double real(Index value) { return static_cast<double>(value); }

// The sizes of a job in vectors, spare lanes included.
struct Model {
  const Kernels& kernels;
  const Correlation& correlation;
  Lanes lanes;
  bool reduces;
  Blocking blocks = blocking_for(lanes, kernels.lanes);
  double groups = real(ceil_div(correlation.output.groups, blocks.group_unit()));

  double blocks_of(const View& view) const {
    return real(ceil_div(view.channels, blocks.channel_unit()));
  }

  // Moving one position between a tensor and a planar tile. Neighbours lie `step` apart.
  double move_planes(const View& view, Index step) const {
    const double elements = real(view.groups * view.channels);
    const double vectors = elements / real(kernels.lanes);
    if (view.channels_last())
      return vectors < 1 ? elements * kElementCycles : vectors * kTransposeCycles;
    const double rows = elements / real(std::max<Index>(1, view.size[kWidth]));
    return rows * kRowCycles + (step > 1 ? elements * kElementCycles : vectors * kCopyCycles);
  }

  // Likewise for a tile in blocks of lanes.
  double move_blocks(const View& view, Index step) const {
    const double vectors = groups * blocks_of(view);
    if (view.channels_last()) {
      if (!blocks.across_groups || view.channels == 1) return vectors * kCopyCycles;
      return vectors * (view.channels < kernels.lanes ? kZipCycles : kTransposeCycles);
    }
    if (step > 1) return std::max(real(view.groups * view.channels) * kElementCycles, vectors);
    const Index run = std::clamp(view.size[kWidth], kernels.lanes / 2, kernels.lanes);
    return vectors * kTransposeCycles * real(kernels.lanes) / real(run);
  }

  double stage_direct_input() const {
    const View& input = correlation.input;
    if (lanes == Lanes::groups) return move_blocks(input, 1);
    if (lanes == Lanes::positions) {
      // With many taps, too few channels are staged at once to fill a transposition.
      if (input.channels_last() && correlation.taps() * kernels.lanes > kChunkSteps) {
        return real(input.groups * input.channels) * kElementCycles;
      }
      return move_planes(input, correlation.axes[2].stride());
    }
    if (!input.channels_last()) return move_planes(input, 1);
    return real(input.groups * input.channels) / real(kernels.lanes) * kCopyCycles;
  }

  // The cycles of one FMA in a product of this size. Its register tile loads each row and column.
  double fma_cycles(double rows, double columns, double row_load, double column_load) const {
    const double most_sides = real(kernels.tile_rows + kernels.tile_columns);
    const double most_sums = real(kernels.tile_rows * kernels.tile_columns);
    if (rows < real(kernels.tile_rows)) {
      columns = std::min({columns, most_sides - rows, most_sums / rows});
    } else {
      columns = std::min(columns, real(kernels.tile_columns));
      rows = std::min({rows, most_sides - columns, most_sums / columns});
    }
    constexpr double kLatency = 4;  // Of an FMA: fewer sums than this wait for each other.
    const double loads = rows * row_load + columns * column_load;
    return std::max(1.0, std::max(loads, kLatency) / (rows * columns));
  }

  // With lanes across positions, the vectors that cover all rows and the halos between them.
  double vectors_of_positions() const {
    const Coordinates extents = correlation.extents();
    const Index rows = volume(extents) / extents[kWidth];
    const double pitch = real(AxisHalo::size_at_most(correlation.axes[2], extents[kWidth], true));
    return std::min(real(rows) * real(ceil_div(extents[kWidth], kernels.lanes)),
                    real(rows) * pitch / real(kernels.lanes) + 1);
  }

  // For one block of output channels.
  double direct_products() const {
    const double positions = real(volume(correlation.extents()));
    const double terms = real(correlation.input.channels * correlation.taps());
    const double phases = real(volume(correlation.phase_counts()));
    const double outputs = blocks_of(correlation.output);
    if (lanes != Lanes::positions) {
      const double rows = reduces ? std::max(1.0, terms) : positions;
      const bool slides = lanes == Lanes::groups && outputs == 1 && correlation.axes[2].dense();
      return positions * terms * share_of_terms(correlation, lanes) *
                 (slides ? kSlidingCycles : fma_cycles(rows, outputs, 1, 1)) +
             rows * phases * kFinishCycles + terms * kPackCycles;
    }
    const double vectors = vectors_of_positions();
    const double load = correlation.axes[2].taps > 1 ? kUnalignedLoad : 1;
    const double planes = real(correlation.input.channels + correlation.output.channels);
    const double stretch =
        real(correlation.axes[1].stride() * correlation.axes[2].stride()) * phases;
    const double box = std::min(positions, kTileElements / (planes * stretch));
    const double in_box = std::max(1.0, box / real(kernels.lanes));
    if (reduces) {
      const double fma =
          fma_cycles(std::max(1.0, terms), outputs, std::max(load, kStreamedLoad), kStreamedLoad);
      return vectors * terms * (fma + kAddLanesCycles / in_box) * kPositionsPenalty;
    }
    return vectors * (terms * fma_cycles(outputs, in_box, 1, load) + phases * kFinishCycles) *
           kPositionsPenalty;
  }

  double direct() const {
    const View& output = correlation.output;
    const bool by_position = lanes == Lanes::positions;
    const Coordinates halo = Halo::size_at_most(correlation, correlation.extents(), by_position);
    const double inputs = real(halo[0]) * real(halo[1]) * real(halo[2]) * real(halo[3]);
    const double move_output = by_position ? move_planes(output, correlation.axes[2].phase_count())
                                           : move_blocks(output, 1);
    return groups * blocks_of(output) * direct_products() + inputs * stage_direct_input() +
           real(volume(output.size)) * move_output;
  }

  double winograd(const SquareShape& shape) const {
    const View& input = correlation.input;
    const View& output = correlation.output;
    const double squares = real(volume(shape.extents));
    const double parts = real(shape.part_count());
    const double terms = real(input.channels * correlation.axes[0].taps) * parts;
    const double outputs = groups * blocks_of(output);
    const double fma = fma_cycles(reduces ? terms : squares, blocks_of(output), 1, 1) *
                       (blocks.across_groups ? kWinogradGroupsPenalty : kWinogradPenalty);
    const double side = real(shape.side);
    const Index dilation = shape.sheets[1] / correlation.axes[2].phase_count();
    const double input_squares = parts * (correlation.axes[0].taps > 1 ? kWinogradDepthHalo : 1);
    const double each_square =
        outputs * kPoints *
            (terms * fma * needed_share(correlation, shape) + (reduces ? 0 : kFinishCycles)) +
        input_squares * (groups * blocks_of(input) * kInputTransformCycles +
                         side * kSide * move_blocks(input, dilation)) +
        outputs * kOutputTransformCycles + side * side * move_blocks(output, shape.sheets[1]);
    const double each_box =
        outputs * terms * (kWeightTransformCycles + real(shape.taps * shape.taps) * kPackCycles);
    const double boxes = std::max(1.0, squares / kWinogradSquaresInBox);
    return real(shape.sheet_count()) * (squares * each_square + boxes * each_box) +
           kWinogradSetUpCycles;
  }
};

}  // namespace

std::optional<double> estimate_cycles(const Job& job, Pass pass, Family family, Lanes lanes) {
  const Model model{job.kernels, job.correlation, lanes, pass == Pass::weight_gradient};
  if (family != Family::winograd) return model.direct();
  const std::optional<SquareShape> shape = square_shape(job.correlation);
  return shape ? std::optional(model.winograd(*shape)) : std::nullopt;
}

}  // namespace tileconv::cpu
