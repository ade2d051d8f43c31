// Where there are few positions, packing the weights would take longer than using them. So the
// input is brought into their order instead, and they are read and written where they lie.
//
// A strip is a box of an output channel's weights, over input channels and taps, that is contiguous
// in memory. Unfolding copies what each position multiplies with a strip into a row of a tile.
#pragma once

#include <array>

#include "cpu/driver/job.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {

class Unfolding {
 public:
  explicit Unfolding(const Job& job);

  Index strips() const;
  Box strip(Index number) const;
  Index longest() const { return volume(strip(0).size); }
  Index pitch() const { return pitch_; }  // From one row to the next.
  // Cuts the strips shorter until, times `tasks`, they keep the threads busy.
  void share_out(Index threads, Index tasks);
  // The longest run of a row that is contiguous in x too.
  Index contiguous_run() const;
  bool meets_padding() const;

  // Between one group of x and the rows of a box of y's positions. Padding loads as zeros.
  void copy(Direction direction, const View& x, Index group, const Box& strip, const Box& box,
            Address rows) const;

 private:
  const Job& job_;
  std::array<Split, kCoordinates> splits_;
  std::array<int, kCoordinates> inner_first_{0, 1, 2, 3};  // The axes of the weights.
  Coordinates stride_{};                                   // Within a row.
  Index pitch_ = 0;
  int outermost_ = 0;  // The last of those axes that a strip spans.
};

}  // namespace tileconv::cpu
