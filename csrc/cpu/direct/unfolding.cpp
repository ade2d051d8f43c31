#include "cpu/direct/unfolding.h"

#include <algorithm>
#include <numeric>

namespace tileconv::cpu {
namespace {

// The strips of a register tile stay in L1 while the positions pass by.
constexpr Index kCachedStripBytes = 4096;
// If one tile holds all positions, only the rounding error of a long sum limits a strip.
constexpr Index kMostStripVectors = 512;

}  // namespace

Unfolding::Unfolding(const Job& job) : job_(job) {
  const TensorLayout weights = weight_layout(job.problem, job.problem.w);
  const Index lanes = job.kernels.lanes;
  const bool one_tile = volume(y_layout(job.problem).size) <= job.kernels.tile_columns;
  const Index most = one_tile ? kMostStripVectors * lanes : kCachedStripBytes / job.element_bytes();
  std::ranges::stable_sort(inner_first_, {}, [&](int a) { return weights.stride[a]; });
  Index length = 1;
  bool whole = true;  // No axis has been cut so far.
  for (const int a : inner_first_) {
    const Index fitting = whole && weights.stride[a] == length ? most / length : 1;
    const Index unit = lanes / std::gcd(lanes, length);  // For whole vectors, where they fit.
    splits_[a] = Split(weights.size[a], unit <= fitting ? unit : 1, fitting);
    whole &= splits_[a].pieces() == 1;
    if (splits_[a].largest() > 1) outermost_ = a;
    stride_[a] = length;
    length *= splits_[a].largest();
  }
  pitch_ = staggered(length, job.kernels.dtype);
}

Index Unfolding::strips() const {
  return splits_[0].pieces() * splits_[1].pieces() * splits_[2].pieces() * splits_[3].pieces();
}

void Unfolding::share_out(Index threads, Index tasks) {
  Split& split = splits_[outermost_];
  cpu::share_out(threads, tasks * strips() / split.pieces(), {&split});
}

Box Unfolding::strip(Index number) const {
  Box box;
  for (const int a : inner_first_) {
    const Range range = splits_[a][take_digit(number, splits_[a].pieces())];
    box.origin[a] = range.begin;
    box.size[a] = range.size;
  }
  return box;
}

Index Unfolding::contiguous_run() const {
  const Problem& p = job_.problem;
  Index run = 1;
  for (const int a : inner_first_) {
    if (splits_[a].largest() <= 1) continue;
    if ((a == 0 ? p.x.channel : p.x.space[a - 1] * p.axes[a - 1].dilation) != run) break;
    run *= splits_[a].largest();
  }
  return run;
}

bool Unfolding::meets_padding() const {
  return std::ranges::any_of(job_.problem.axes, [](const Axis& axis) {
    return axis.pad > 0 ||
           (axis.output - 1) * axis.stride + shift_of(axis, axis.kernel - 1) >= axis.input;
  });
}

void Unfolding::copy(Direction direction, const View& x, Index group, const Box& strip,
                     const Box& box, Address rows) const {
  const auto& axes = job_.problem.axes;
  const bool padded = meets_padding();
  if (padded) zero_elements(rows, volume(box.size) * pitch_);
  const Coordinates row_stride = {box.size[1] * box.size[2] * box.size[3] * pitch_,
                                  box.size[2] * box.size[3] * pitch_, box.size[3] * pitch_, pitch_};
  // Positions that have the same taps inside x share a copy, which has three axes to spare.
  Coordinates together{box.size[0], 1, 1, 1}, apart = box.size;
  apart[0] = 1;
  for (int a = 2; a < kCoordinates && !padded; ++a) std::swap(together[a], apart[a]);
  for_each_position(apart, [&](const Coordinates& at) {
    Address in_x = x.data + group * x.group_stride + strip.origin[0] * x.channel_stride +
                   box.origin[0] * x.stride[0];
    Address in_rows = rows + dot(at, row_stride);
    TransferAxes copied;
    copied[0] = {strip.size[0], x.channel_stride, stride_[0]};
    copied[kCoordinates] = {together[0], x.stride[0], row_stride[0]};
    for (int a = 1; a < kCoordinates; ++a) {
      const Axis& axis = axes[a - 1];
      const Index first = (box.origin[a] + at[a]) * axis.stride + shift_of(axis, strip.origin[a]);
      const Run taps = clip({first, strip.size[a], axis.dilation}, axis.input);
      if (taps.count == 0) return;
      in_x = in_x + taps.first * x.stride[a];
      in_rows = in_rows + taps.at * stride_[a];
      copied[a] = {taps.count, taps.count > 1 ? axis.dilation * x.stride[a] : 0, stride_[a]};
      if (a == 1) continue;
      copied[kWidth + a] = {together[a], together[a] > 1 ? axis.stride * x.stride[a] : 0,
                            row_stride[a]};
    }
    strided_copy(job_.kernels, direction, in_x, in_rows, copied);
  });
}

}  // namespace tileconv::cpu
