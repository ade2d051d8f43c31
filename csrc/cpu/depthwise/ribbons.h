// Cuts a box of a correlation into the ribbons of the stencil kernels, and lists which of their
// taps lie inside the input.
#pragma once

#include <vector>

#include "cpu/driver/job.h"
#include "cpu/kernels/stencil.h"

namespace tileconv::cpu {

// The axis that ribbons run along. The other one of height and width crosses them.
inline int ribbon_axis(const Job& job) { return job.by_position() ? 1 : 2; }
inline int crossing_axis(const Job& job) { return 3 - ribbon_axis(job); }

// The vectors of these groups, spare lanes included.
Index vectors_in(const Job& job, Coordinates size, Index groups);

// How one phase is cut. For a run, the outputs of a ribbon and the taps of the run must advance
// through the input by the same step.
struct RibbonShape {
  RibbonShape(const Axis& axis, Index outputs, Index longest_ribbon);

  Index spacing = 1;  // Between the outputs of a ribbon.
  Index period;       // Between the taps of a run.
  Index length;       // Of a ribbon.
};

// The tiles begin at the groups in hand, and at position 0 of their tensors.
struct StencilTiles {
  Tile input, weights, output, bias;
  Index groups;
  void* moments = nullptr;  // See Stencil.
};

// What the kernels take for a vector of outputs, loading and storing it included.
Index fmas_of_output(const Correlation& correlation);

// One thread's tables.
class Ribbons {
 public:
  explicit Ribbons(const Job& job) : job_(job) {}

  void run(void (*kernel)(const Stencil&), const Correlation& correlation, const Box& box,
           const StencilTiles& tiles, Traffic traffic);

 private:
  void list_tap_rows(const AxisPhase& deep, const AxisPhase& crossing, const StencilTiles& tiles);
  void list_rows(const Axis& deep, const Axis& crossing, const Box& box, const Coordinates& in,
                 const Coordinates& out);
  bool may_walk(const Axis& axis) const;  // With the tap rows that are listed.
  // For a ribbon that begins at output `first`.
  void list_runs(const AxisPhase& phase, const RibbonShape& shape, Index first, Index outputs,
                 const StencilTiles& tiles);

  const Job& job_;
  const Index lanes_ = job_.kernels.lanes;
  const int along_ = 1 + ribbon_axis(job_), across_ = 1 + crossing_axis(job_);  // As coordinates.
  std::vector<StencilRow> rows_;
  std::vector<TapRun> tap_rows_, runs_;
};

}  // namespace tileconv::cpu
