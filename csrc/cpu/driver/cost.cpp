#include "cpu/driver/cost.h"

#include <algorithm>
#include <bit>

namespace tileconv::cpu {
namespace {

// For each vector that is staged or stored.
constexpr Rate kTranspose{"transpose", 7};
constexpr Rate kInterleave{"interleave", 5};
// For each row of a planar tile.
constexpr Rate kRow{"row", 4};

// Channels that fill only a quarter of a vector are copied one by one.
bool is_scattered(const Job& job, const TensorLayout& tensor) {
  return 4 * tensor.groups * tensor.channels <= job.kernels.lanes;
}

}  // namespace

double Cost::cycles() const {
  double sum = 0;
  for (const CostTerm& term : terms_) sum += term.amount * term.rate;
  return sum;
}

Cost operator+(Cost first, const Cost& second) {
  first.terms_.insert(first.terms_.end(), second.terms_.begin(), second.terms_.end());
  return first;
}

Cost operator*(double factor, Cost cost) {
  for (CostTerm& term : cost.terms_) term.amount *= factor;
  return cost;
}

Index fitted_to_cache(const Job& job, Index bytes) {
  const bool is_narrow = job.kernels.lanes * job.element_bytes() < kCacheLine;
  return is_narrow && !job.correlation.planar() ? bytes * 9 / 16 : bytes;
}

double group_blocks(const Job& job) {
  return real(ceil_div(job.problem.groups, job.blocking().group_unit()));
}

double channel_blocks(const Job& job, const TensorLayout& tensor) {
  return real(ceil_div(tensor.channels, job.blocking().channel_unit()));
}

Cost move_planes(const Job& job, const TensorLayout& tensor, Index step) {
  const double elements = real(tensor.groups * tensor.channels);
  const double vectors = elements / real(job.kernels.lanes);
  if (tensor.channels_last()) {
    if (vectors >= 1) return vectors * kTranspose;
    if (step > 1) return elements * kElement;
    if (std::has_single_bit(static_cast<unsigned>(elements))) return vectors * kInterleave;
    return is_scattered(job, tensor) ? elements * kElement : kTranspose;
  }
  const double rows = elements / real(std::max<Index>(1, tensor.size[kWidth]));
  return rows * kRow + (step > 1 ? elements * kElement : vectors * kCopy);
}

Cost move_blocks(const Job& job, const TensorLayout& tensor, Index step) {
  const Index lanes = job.kernels.lanes;
  const double vectors = group_blocks(job) * channel_blocks(job, tensor);
  if (tensor.channels_last()) {
    if (is_scattered(job, tensor)) return real(tensor.groups * tensor.channels) * kElement;
    if (job.vectors != VectorAxis::groups || tensor.channels == 1) return vectors * kCopy;
    return vectors * (tensor.channels < lanes ? kInterleave : kTranspose);
  }
  if (step > 1) return real(tensor.groups * tensor.channels) * kElement;
  const Index run = std::clamp(tensor.size[kWidth], lanes / 2, lanes);
  return vectors * real(lanes) / real(run) * kTranspose;
}

// AVX-512 does it within the FMA that is its only use.
double broadcast_load(const Job& job, double columns) {
  return columns == 1 && job.kernels.lanes * job.element_bytes() == kCacheLine ? 1.1 : 1.5;
}

double fma_slowdown(const Job& job, double rows, double columns, double row_load,
                    double column_load) {
  const Kernels& kernels = job.kernels;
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

}  // namespace tileconv::cpu
