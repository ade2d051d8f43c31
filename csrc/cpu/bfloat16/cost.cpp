// The rates count instructions, and err on the slow side. They have been compared with timings of
// AVX512-BF16, but not of AMX.
#include <algorithm>

#include "cpu/bfloat16/bfloat16.h"
#include "cpu/driver/halo.h"

namespace tileconv::cpu {
namespace {

constexpr Rate kPairFma{"pair_fma", 1};
// For each 32 values.
constexpr Rate kMove{"pair_move", 4};
constexpr Rate kTranspose{"pair_transpose", 14};
constexpr Rate kPackPairs{"pair_pack", 28};
constexpr Rate kReadAgain{"pair_read_again", 8};
// For each value that is moved alone.
constexpr Rate kGather{"pair_gather", 8};
// For each copy or product, with its configuration of AMX.
constexpr Rate kCall{"pair_call", 700};

// No sum is taken in parts, so a tile of weights has all its terms.
constexpr Index kMostTerms = 32768;

double vectors_of(Index values) { return real(ceil_div(values, kPanelWidth)); }

// One position of a group, to or from a tile. Neighbours lie `step` apart in the tensor.
Cost move(const TensorLayout& tensor, Index step, bool tile_is_planar) {
  const bool planar = tensor.channel_stride != 1;
  const Index width = std::max<Index>(1, ceil_div(tensor.size[kWidth], step));
  const Index along = tile_is_planar ? width : tensor.channels;
  const Index across = tile_is_planar ? tensor.channels : width;
  const Index spacing = planar ? step * tensor.stride[kWidth] : 1;
  if (planar == tile_is_planar && (spacing == 1 || spacing == 2)) {
    return vectors_of(along * spacing) * real(across) / real(width) * kMove;
  }
  if (spacing != 1) return real(tensor.channels) * kGather;
  return vectors_of(along) * real(round_up(across, kSumLanes)) / real(width) * kTranspose;
}

// Of one row and step. A lone vector of sums waits for itself as long as two take.
Cost products(const Job& job, Index depth) {
  const UnitKernels& unit = *job.unit;
  const Index vectors = std::max<Index>(2, ceil_div(job.correlation.output.channels, kSumLanes));
  return real(vectors * std::max(depth, unit.least_depth)) / real(unit.terms_in_fma) *
         unit.slowdown * kPairFma;
}

double staged_positions(const Correlation& correlation, bool adjacent) {
  const Coordinates halo = Halo::size_at_most(correlation, correlation.extents(), adjacent);
  return real(halo[0]) * real(halo[1]) * real(halo[2]) * real(halo[3]);
}

// With the dropped ones: a band runs on into the next row, through the halo between them.
double banded_rows(const Job& job) {
  const Coordinates extents = job.correlation.extents();
  const PhasedAxis &column = job.correlation.axes[1], &row = job.correlation.axes[2];
  const Index band = job.unit->band, rows = volume(extents) / extents[kWidth];
  if (volume(extents) == extents[0]) return real(round_up(rows, band));
  const bool skips_rows = column.taps > 1 && (column.stride() > 1 || column.length() == 1);
  const Index apart = round_up(row.length(), band);
  const Index each = skips_rows ? apart : std::min(apart, row.length() + row.span);
  return std::max(real(band), real(rows) * real(each));
}

// Of one group, like the next.
Cost correlate(const Job& job) {
  const Correlation& correlation = job.correlation;
  const TensorLayout &input = correlation.input, &output = correlation.output;
  const PhasedAxis& row = correlation.axes[2];
  const Index width = block_width(input.channels), inputs = round_up(input.channels, width);
  // Neighbouring taps of a forward pass share a step if they fit.
  Index together = job.pass == Pass::forward && row.phases[0].axis.dilation == 1
                       ? std::max<Index>(1, kMostDepth / inputs)
                       : 1;
  while (row.taps % together != 0) --together;
  const double rows = banded_rows(job);
  const double steps = real(correlation.taps()) * real(inputs) / real(width * together);
  const double staged = staged_positions(correlation, false);
  const double boxes = std::max(1.0, staged * real(inputs * 2) / real(job.unit->tile_bytes));
  const double weights = vectors_of(output.channels) * real(inputs * job.problem.taps());
  const Index step = 2 * row.residues <= row.stride() ? row.stride() : 1;
  const Cost finish = real(ceil_div(output.channels, kSumLanes)) * kFinish +
                      (output.channel_stride == 1 ? Cost{} : move(output, 1, false));
  return rows * steps * products(job, width * together) +
         (reads_in_place(job) ? Cost{} : staged * move(input, step, false)) +
         real(volume(output.size)) * finish + weights * (kPackPairs + (boxes - 1) * kReadAgain) +
         (boxes * real(2 + volume(correlation.phase_counts())) + vectors_of(output.channels)) *
             kCall;
}

Cost reduce(const Job& job) {
  const Correlation& correlation = job.correlation;
  const TensorLayout &input = correlation.input, &output = correlation.output;
  const Index positions = volume(output.size), taps = correlation.taps();
  const Index terms = input.channels * taps, width = output.size[kWidth];
  const double boxes = real(ceil_div(positions, kSummedPositions));
  const double shares = real(ceil_div(output.channels, kMostSummedOutputs));
  const double rows = real(round_up(terms, job.unit->band));
  const double sums = real(ceil_div(output.channels, kSumLanes)) * real(terms);
  double copies = 1;
  for (const PhasedAxis& axis : correlation.axes) copies *= real(axis.residues);
  const double calls = copies + real(taps > 1 ? taps : 0) + real(ceil_div(terms, kUnfoldedRows));
  const Cost unfold = real(positions) / real(width) * vectors_of(width) * real(terms) * kMove;
  const Cost stage_input =
      staged_positions(correlation, true) * move(input, correlation.axes[2].stride(), true) +
      (taps > 1 ? unfold : Cost{}) + boxes * calls * kCall;
  const Cost stage_output =
      real(positions) * (move(output, 1, false) + vectors_of(output.channels) * kMove) +
      boxes * vectors_of(output.channels) * kCall;
  return vectors_of(positions) * rows * products(job, kMostDepth) + shares * stage_input +
         real(ceil_div(terms, kMostSummedOutputs)) * stage_output + sums * boxes * kFinish +
         sums * kTranspose;
}

}  // namespace

std::optional<Estimate> estimate_pairs(const Job& job) {
  const Index inputs = job.correlation.input.channels, taps = job.problem.taps();
  if (job.unit == nullptr || inputs == 0 || job.correlation.taps() == 0) return std::nullopt;
  const Index terms = round_up(inputs, block_width(inputs)) * taps;
  if (terms > kMostTerms) return std::nullopt;
  // With narrow groups, spare lanes would take many times the weights.
  const Index outputs = job.correlation.output.channels, groups = job.problem.groups;
  const Index packed = groups * terms * round_up(outputs, kPanelWidth);
  constexpr Index kMostGrowth = 8;
  const bool wastes = packed > kThreadBytes / 4 + kMostGrowth * groups * inputs * taps * outputs;
  return Estimate{real(groups) * (job.pass == Pass::weight_gradient ? reduce(job) : correlate(job)),
                  wastes, job.unit};
}

}  // namespace tileconv::cpu
