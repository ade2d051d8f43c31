// activation(x * scale + shift + residual), and its gradients.
#pragma once

#include "cpu/norm/channel_passes.h"

namespace tileconv::cpu {

// A small dense tensor that broadcasts over the positions, and maybe over the samples or channels.
struct Broadcast {
  Address data;  // May be null.
  bool per_sample = false, per_channel = false;
};

// Those that are not wanted are null.
struct ActivateGradients {
  void *x = nullptr, *residual = nullptr;
  Address scale, shift;
};

class Activate {
 public:
  // The shape is per sample if the scale or the shift is.
  Activate(const ChannelShape& shape, Activation activation, const Broadcast& scale,
           const Broadcast& shift, const Execution& execution);

  void forward(const void* x, const void* residual, void* result) const;
  // With `result`, ReLU and the sigmoid need neither x nor the shift. They and `none` are the only
  // activations that may follow a residual. The scale's gradient needs x in any case.
  void backward(const void* x, const void* result, const void* grad,
                const ActivateGradients& grads) const;

  // For a convolution to apply it, without a residual. It refers to this object.
  Prologue prologue() const {
    return {passes_.kernels_of(activation_), activation_.slope, passes_.coefficients(), true};
  }
  // The rest of the backward pass, once such a convolution has made the gradient of x.
  void backward_after(const Prologue& prologue, const ActivateGradients& grads) const {
    write_gradients(prologue.sums(), grads);
  }

 private:
  void write_gradients(const ChannelSums& sums, const ActivateGradients& grads) const;
  Index elements_of(const Broadcast& tensor) const;
  // Calls visit(entry, the tensor's element for it), in order.
  template <class Visit>
  void for_each_entry(const Broadcast& tensor, Visit visit) const;
  void set(Coefficient which, const Broadcast& tensor);
  void write_gradient(const std::vector<double>& sums, const Broadcast& tensor, Address to) const;

  const ChannelShape shape_;
  const Activation activation_;
  const Broadcast scale_, shift_;
  ChannelPasses passes_;
};

}  // namespace tileconv::cpu
