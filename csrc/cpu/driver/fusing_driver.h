// A driver that can do part of the work of the norms before and after its convolution.
#pragma once

#include "cpu/driver/driver.h"
#include "cpu/driver/tasks.h"
#include "cpu/tile/correction.h"
#include "cpu/tile/moments.h"
#include "cpu/tile/prologue.h"

namespace tileconv::cpu {

// Each is optional.
struct Fusion {
  Prologue* prologue = nullptr;            // With both gradients, that of x comes out gated.
  Moments* moments = nullptr;              // For a forward pass.
  const Correction* correction = nullptr;  // For both gradients, if the job `corrects`.
};

// The parts of a Fusion that a plan takes.
struct Fusible {
  bool prologue = false, moments = false, correction = false;
};

class FusingDriver : public Driver {
 public:
  using Driver::Driver;

  // For this job, in its tiles.
  virtual Fusible fusible() const = 0;
  // As `run`.
  virtual bool run_fused(const Fusion& fusion, const Operands& operands, Address packed,
                         Team team) const = 0;

  bool run(const Operands& operands, Address packed, Team team) const final {
    return run_fused({}, operands, packed, team);
  }

 protected:
  // Cuts a correlation's tasks for the team, and gives the moments, if any, a place for each box.
  Tasks begin_tasks(const Tasks& planned, Moments* moments, Team team) const {
    if (moments == nullptr) return planned.shared_out(team.working);
    const TensorLayout& output = job_.correlation.output;
    moments->begin(job_.kernels, planned.boxes(), output.groups * output.channels);
    return planned.in_whole_boxes(team.working);
  }

  // The elements of a buffer that holds a box with the strides of its tensor, so that the same
  // tables of offsets serve both. None if the gaps would make it too large.
  static Index mirrored_elements(const TensorLayout& tensor, const Coordinates& box) {
    Index elements = tensor.channels;
    for (int a = 0; a < kCoordinates; ++a) elements += (box[a] - 1) * tensor.stride[a];
    return elements * element_bytes(tensor.dtype) <= kThreadBytes / 8 ? elements : 0;
  }
};

}  // namespace tileconv::cpu
