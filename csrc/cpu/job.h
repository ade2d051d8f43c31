// What a driver is given. Each driver has two entry points: one describes its tiles, one runs them.
#pragma once

#include "core/plan.h"
#include "cpu/correlation.h"
#include "cpu/kernels.h"

namespace tileconv::cpu {

struct Job {
  const Kernels& kernels;
  // For a weight gradient, the forward pass's: `output` is read, `weights` and `bias` are written.
  Correlation correlation;
  Lanes lanes = Lanes::channels;
  double cycles = 0;  // The planner's estimate.

  bool by_position() const { return lanes == Lanes::positions; }
  Blocking blocking() const { return blocking_for(lanes, kernels.lanes); }
  // The channels of a group that are multiplied together: whole register tiles, in equal slices.
  Index slice_of(Index channels) const {
    constexpr Index kSliceChannels = 64;  // The widest register tile.
    const Index most = lanes == Lanes::groups ? 2 * kernels.tile_columns : kSliceChannels;
    return Split(channels, blocking().channel_unit(), most).largest();
  }
  // The output channels that a product works on, spare lanes included.
  Index lanes_for(Range groups, Range channels) const {
    return round_up(groups.size, blocking().group_unit()) *
           round_up(channels.size, blocking().channel_unit());
  }
  Index element_bytes() const { return tileconv::element_bytes(kernels.dtype); }
  bool has_compute_type(const View& view) const { return view.data.dtype == kernels.dtype; }
};

struct Driver {
  // Fills in all but the family and the reason.
  Plan (*describe)(const Job& job);
  // False if it met a NaN or an infinity that it may have spread. The result is then undefined.
  bool (*run)(const Job& job, int threads);
};

extern const Driver kDirectCorrelate;
extern const Driver kDirectReduce;
extern const Driver kWinogradCorrelate;
extern const Driver kWinogradReduce;

}  // namespace tileconv::cpu
