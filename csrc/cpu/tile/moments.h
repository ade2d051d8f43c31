// For the batch norm after a convolution: the sum of each output channel, and that of its squares.
// The leaf kernels take them from their registers, so nobody reads the output for them.
//
// Each box has sums of its own, which are added in order. So the boxes must not depend on the
// threads.
#pragma once

#include <vector>

#include "cpu/base/address.h"
#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

class Moments {
 public:
  // The driver calls this first.
  void begin(const Kernels& kernels, Index boxes, Index channels);
  // What Product::moments takes, for channels that begin at a whole vector.
  void* of(Index box, Index channel) const {
    return (first_ + (box * box_stride_ + 2 * channel)).data;
  }
  // Writes the sum of each channel, and then each sum of squares.
  void add_up(double* totals) const;

 private:
  template <class T>
  void add_up(const T* first, double* totals) const;

  Index lanes_ = 1, boxes_ = 0, channels_ = 0, box_stride_ = 0;
  std::vector<std::byte> memory_;
  Address first_;
};

}  // namespace tileconv::cpu
