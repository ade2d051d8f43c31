// Which positions of its source each position of a pool's result reads, along one axis.
#pragma once

#include <vector>

#include "cpu/base/split.h"
#include "cpu/kernels/pooling.h"
#include "cpu/pool/pool.h"

namespace tileconv::cpu {

// The windows of some neighbouring results.
struct WindowTable {
  Range results;
  Range sources;  // All that they read. The windows count from its beginning.
  std::vector<Window> windows;
  // Of an average: its outputs' factors of the divisor or, for the gradient, their reciprocals.
  std::vector<double> factors;
};

class WindowAxis {
 public:
  WindowAxis(const Pool& pool, int axis, bool gradient);

  Index results() const { return gradient_ ? axis_.input : axis_.output; }
  Index sources() const { return gradient_ ? axis_.output : axis_.input; }
  Index step() const { return step_; }
  Index tap_step() const { return gradient_ ? -step_ * axis_.stride / axis_.dilation : 1; }
  Index most_sources_of(Index count) const;  // Of that many neighbouring results.

  void list(Range results, WindowTable& table) const;

 private:
  Index span() const { return (axis_.kernel - 1) * axis_.dilation + 1; }
  Window window_of(Index result) const;
  Window inputs_of(Index output) const;
  Window outputs_of(Index input) const;
  Index divisor_of(Index output) const;

  const Pool& pool_;
  const Axis& axis_;
  bool gradient_, is_width_;
  Index step_;
};

}  // namespace tileconv::cpu
