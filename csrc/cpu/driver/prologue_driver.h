// A driver that can read x through a Prologue: in a forward pass, or for both gradients.
#pragma once

#include "cpu/driver/driver.h"
#include "cpu/tile/prologue.h"

namespace tileconv::cpu {

class PrologueDriver : public Driver {
 public:
  using Driver::Driver;

  // For this job, in its tiles.
  virtual bool takes_prologue() const = 0;
  // As `run`. The gradient of x comes out gated.
  virtual bool run_after(Prologue* prologue, const Operands& operands, Address packed,
                         Team team) const = 0;

  bool run(const Operands& operands, Address packed, Team team) const final {
    return run_after(nullptr, operands, packed, team);
  }

 protected:
  // The elements of a buffer that holds a box with the strides of its tensor, so that the same
  // tables of offsets serve both. None if the gaps would make it too large.
  static Index mirrored_elements(const TensorLayout& tensor, const Coordinates& box) {
    Index elements = tensor.channels;
    for (int a = 0; a < kCoordinates; ++a) elements += (box[a] - 1) * tensor.stride[a];
    return elements * element_bytes(tensor.dtype) <= kThreadBytes / 8 ? elements : 0;
  }
};

}  // namespace tileconv::cpu
