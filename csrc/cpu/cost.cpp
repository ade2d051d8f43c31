#include "cpu/cost.h"

#include <algorithm>

#include "cpu/halo.h"
#include "cpu/winograd_tiles.h"

namespace tileconv::cpu {
namespace {

// For each vector that is staged or stored.
constexpr double kCopyCycles = 3;
constexpr double kTransposeCycles = 7;
// For each vector of a register tile, whatever its number of steps.
constexpr double kFinishCycles = 3;
// For each square of vectors.
constexpr double kTransformCycles = 170;
constexpr double kSetUpCycles = 2000;

double real(Index value) { return static_cast<double>(value); }

// The sizes of a job in vectors, spare lanes included.
struct Model {
  const Job& job;
  const Correlation& correlation;
  Lanes lanes;
  Blocking blocks;

  double groups() const { return real(ceil_div(correlation.output.groups, blocks.group_unit())); }
  double blocks_of(const View& view) const {
    return real(ceil_div(view.channels, blocks.channel_unit()));
  }

  // Staging or storing one position of a tensor, whose rows are `step` apart.
  double move(const View& view, bool broadcast, Index step = 1) const {
    const Index vector = job.kernels.lanes;
    const double elements = real(view.groups * view.channels);
    const double dense = elements / real(vector);
    const bool interleaved = view.channels_last();
    if (lanes == Lanes::positions || (broadcast && !interleaved)) {
      if (step > 1 || (interleaved && view.groups * view.channels < vector)) return elements;
      return dense * (interleaved ? kTransposeCycles : kCopyCycles);
    }
    if (broadcast) return std::max(dense, real(view.groups) / 2) * kCopyCycles;
    const double vectors = groups() * blocks_of(view);
    if (interleaved && (!blocks.across_groups || view.channels == 1)) return vectors * kCopyCycles;
    if (!interleaved && step > 1) return std::max(elements, vectors);
    const Index run = interleaved ? view.channels : view.size[kWidth];
    return vectors * kTransposeCycles * real(vector) / real(std::clamp(run, vector / 2, vector));
  }

  // A register tile needs a load for each row and column. Unaligned vectors take two.
  double step_cycles(double rows, double columns, double row_load, double column_load) const {
    const double most = real(job.kernels.tile_rows + job.kernels.tile_columns);
    const double sums = real(job.kernels.tile_rows * job.kernels.tile_columns);
    if (rows < real(job.kernels.tile_rows)) {
      columns = std::min({columns, most - rows, sums / rows});
    } else {
      columns = std::min(columns, real(job.kernels.tile_columns));
      rows = std::min({rows, most - columns, sums / columns});
    }
    constexpr double kLatency = 4;
    const double loads = rows * row_load + columns * column_load;
    return std::max({1.0, loads / (rows * columns), kLatency / (rows * columns)});
  }

  // The share of lanes that rows of this width, and their halo, leave in use.
  double row_share() const {
    const Coordinates extents = correlation.extents();
    const Index vector = job.kernels.lanes;
    const Index pitch = AxisHalo::size_at_most(correlation.axes[2], extents[kWidth], true);
    const Index rows = volume(extents) / extents[kWidth];
    const Index padded = round_up(extents[kWidth], vector);
    return real(extents[kWidth]) /
           std::min(real(padded), real(pitch) + real(vector) / real(2 * rows));
  }

  double direct(bool reduces) const {
    const View& input = correlation.input;
    const View& output = correlation.output;
    const double positions = real(volume(correlation.extents()));
    const double terms = real(input.channels * correlation.taps());
    const double phases = real(volume(correlation.phase_counts()));
    const double outputs = blocks_of(output);
    const bool by_position = lanes == Lanes::positions;
    const double vectors =
        by_position ? positions / real(job.kernels.lanes) / row_share() : positions;
    const double unaligned = by_position && correlation.axes[2].taps > 1 ? 2 : 1;
    double step = step_cycles(reduces ? std::max(1.0, terms) : vectors, outputs, unaligned, 1);
    if (by_position && !reduces) step = step_cycles(outputs, vectors, 1, unaligned);
    const double sums = reduces ? terms * (by_position ? 4 : 1) : vectors * phases;
    const double products = groups() * outputs * (vectors * terms * step + sums * kFinishCycles);

    const Coordinates halo = Halo::size_at_most(correlation, correlation.extents(), by_position);
    const PhasedAxis& width = correlation.axes[2];
    const double staging =
        real(halo[0]) * real(halo[1]) * real(halo[2]) * real(halo[3]) *
            move(input, lanes == Lanes::channels, by_position ? width.stride() : 1) +
        positions * phases * move(output, false, by_position ? width.phase_count() : 1);
    const double packing = by_position ? 0 : groups() * outputs * terms * kTransposeCycles;
    return products + staging + packing;
  }

  std::optional<double> winograd(bool reduces) const {
    const std::optional<SquareShape> shape = square_shape(correlation);
    if (!shape) return std::nullopt;
    const View& input = correlation.input;
    const View& output = correlation.output;
    const double squares = real(volume(shape->extents));
    const double all_squares = squares * real(shape->sheet_count());
    const double parts = real(shape->part_count());
    const double terms = real(input.channels * correlation.axes[0].taps) * parts;
    const double outputs = blocks_of(output);
    const double step = step_cycles(reduces ? terms : squares, outputs, 1, 1);
    // The points come from further out in the cache than a direct tile does.
    constexpr double kSlowerProduct = 1.1;
    const double products = groups() * outputs * kPoints * all_squares *
                            (terms * step * kSlowerProduct + (reduces ? 0 : kFinishCycles));

    const double side = real(shape->side);
    const double halo = correlation.axes[0].taps > 1 ? 1.8 : 1;
    const double transforms =
        all_squares * groups() * (blocks_of(input) * parts * halo + outputs) * kTransformCycles;
    const Index dilation = shape->sheets[1] / correlation.axes[2].phase_count();
    const double staging =
        all_squares * (side * kSide * parts * halo * move(input, false, dilation) +
                       side * side * move(output, false, shape->sheets[1]));
    constexpr double kSquaresInBox = 96;
    const double boxes = real(shape->sheet_count()) * std::max(1.0, squares / kSquaresInBox);
    const double weights = groups() * outputs * terms * boxes *
                           (kTransformCycles + real(shape->taps * shape->taps) * kTransposeCycles);
    return products + transforms + staging + weights + kSetUpCycles;
  }
};

}  // namespace

std::optional<double> estimate_cycles(const Job& job, Pass pass, Family family, Lanes lanes) {
  const Model model{job, job.correlation, lanes, blocking_for(lanes, job.kernels.lanes)};
  const bool reduces = pass == Pass::weight_gradient;
  if (family == Family::winograd) return model.winograd(reduces);
  return model.direct(reduces);
}

}  // namespace tileconv::cpu
