// Runs the kernels of kernels/norm.h over whole tensors, each in one pass over memory.
//
// The tensors are cut into cells by their shape alone. Each cell has sums of its own, and those are
// added in order, in double. So no bit depends on the threads.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "cpu/base/address.h"
#include "cpu/base/split.h"
#include "cpu/kernels/norm.h"
#include "cpu/tile/prologue.h"

namespace tileconv::cpu {

// Of dense tensors that are not empty.
struct ChannelShape {
  DType dtype = DType::float32;
  Index batch = 1, channels = 1, positions = 1;
  bool channels_last = false;
  bool per_sample = false;  // Whether each sample has coefficients and sums of its own.

  Index sets() const { return per_sample ? batch : 1; }
  // An entry is a channel of a set.
  Index entries() const { return sets() * channels; }
  Index values_of_entry() const { return batch / sets() * positions; }
  Index offset(Index sample, Index channel, Index position) const {
    return sample * channels * positions +
           (channels_last ? position * channels + channel : channel * positions + position);
  }
};

// A further term of the gradient of x. It has its channels side by side, and more than one. They
// may be some of a wider tensor's, whose positions lie `stride` apart.
struct Addend {
  const void* data = nullptr;
  Index stride = 0;
};

struct Execution {
  int threads = 1;
  std::string isa;  // For tests: one of available_isas(), or empty for default_isa().
};

class ChannelPasses {
 public:
  // Those that a kernel doesn't use are null.
  struct Tensors {
    const void *x = nullptr, *residual = nullptr, *result = nullptr, *grad = nullptr;
    const void *gated = nullptr, *x_grad = nullptr;
    Addend addend;
  };

  ChannelPasses(const ChannelShape& shape, const Execution& execution);

  // Rounds to the compute type. At first the coefficients leave x as it is.
  void set(Coefficient which, const std::vector<double>& values);
  double rounded(double value) const {
    return kernels_.dtype == DType::float64 ? value : static_cast<float>(value);
  }
  Address coefficients(Coefficient which) const {
    return Address(coefficients_.data(), kernels_.dtype) + which * coefficient_stride_;
  }
  TileNorm::Coefficients coefficients() const;

  const ActivationKernels& kernels_of(Activation activation) const {
    return norm_kernels_for(kernels_).activations[static_cast<int>(activation.kind)];
  }

  ChannelSums moments(const void* x) const;
  void apply(Activation activation, const Tensors& tensors) const;
  // A small residual has no positions, just samples and channels. That needs channels_last, and
  // more than one channel.
  ChannelSums gate(Activation activation, const Tensors& tensors, bool sums,
                   bool small_residual = false) const;
  void correct(Activation activation, const Tensors& tensors, bool small_residual = false) const;

 private:
  struct Pass;
  class Worker;

  ChannelSums run(Pass pass) const;
  Index cells() const { return samples_.pieces() * positions_.pieces() * channels_.pieces(); }

  const Kernels& kernels_;
  const int threads_;
  const ChannelShape shape_;
  const Index sample_positions_;  // In the given shape.
  Split samples_, channels_, positions_;
  const Index coefficient_stride_ = shape_.entries() + kernels_.lanes;
  std::vector<std::byte> coefficients_;
};

}  // namespace tileconv::cpu
