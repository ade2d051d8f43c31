// Batch, instance and group norm, each with a residual and an activation after it.
//
// They differ in which values share statistics: those of a group of channels, in one sample or in
// all. The statistics are an array of doubles, with the mean of each group and then each variance.
#pragma once

#include "cpu/norm/channel_passes.h"
#include "cpu/tile/correction.h"
#include "cpu/tile/prologue.h"

namespace tileconv::cpu {

struct NormProblem {
  ChannelShape shape;
  Index group_channels = 1;
  bool measures = true;  // The statistics are the input's, and so gradients pass through them.
  double eps = 0;
  Activation activation;

  Index groups() const { return shape.entries() / group_channels; }
  Index values_of_group() const { return shape.values_of_entry() * group_channels; }
};

// `moments` are those of tile/moments.h, if the convolution that made x took them. They mostly
// spare a pass.
void measure_statistics(const NormProblem& problem, const void* x, double* statistics,
                        const Execution& execution, const double* moments = nullptr);

// These two are for groups of one channel.
void read_running_statistics(const NormProblem& problem, Address mean, Address variance,
                             double* statistics);
void update_running_statistics(const NormProblem& problem, const double* statistics,
                               double momentum, Address mean, Address variance);

// Those that are not wanted are null. That of x may take the place of the result's.
struct NormGradients {
  void *x = nullptr, *residual = nullptr;
  Address weight, bias;
  // For a DeferredCorrection. Then `backward` writes only the residual's gradient, which is the
  // gated one, and not that of x.
  double* correction = nullptr;
  Addend addend;  // Only for a norm that measures, and writes the gradient of x.
};

// The gradient of a norm's result, which may come in two terms.
struct Upstream {
  const void *grad, *second = nullptr;
  bool second_is_small = false;  // As a residual of ChannelPasses::gate.
};

// A norm whose statistics are known.
class Norm {
 public:
  // The weight and the bias may be null.
  Norm(const NormProblem& problem, const double* statistics, Address weight, Address bias,
       const Execution& execution);

  void forward(const void* x, const void* residual, void* result) const;
  // A residual is not read again. So after one, an activation must be ReLU, and needs `result`.
  void backward(const void* x, const void* result, const Upstream& upstream,
                const NormGradients& grads);

  // For a convolution to apply it. It refers to this norm.
  Prologue prologue() const;
  // The rest of the backward pass, once such a convolution has gated the gradient, in the place of
  // x's.
  void backward_after(const Prologue& prologue, const void* x, const NormGradients& grads);

 private:
  // Writes the parameters' gradients, and prepares the correction of x's. False if none is due.
  bool use_sums(ChannelSums sums, const NormGradients& grads);
  void set_correction(const ChannelSums& normalized);

  const NormProblem problem_;
  ChannelPasses passes_;
  std::vector<double> weight_;
  // For each entry: the mean less its rounded value, and the inverse of the standard deviation.
  std::vector<double> mean_rest_, inverse_;
};

// The last step of a batch norm's backward pass, which that has left to whoever made its x.
class DeferredCorrection {
 public:
  // There are kCoefficients for each channel.
  DeferredCorrection(const ChannelShape& shape, const double* coefficients, const void* x,
                     const Execution& execution);

  void apply(const void* gated, void* x_grad) const {
    passes_.correct({}, {x_, nullptr, nullptr, gated, nullptr, x_grad});
  }
  // For a convolution to apply it. It refers to this object.
  Correction in_tiles() const { return {passes_.kernels_of({}), passes_.coefficients(), x_}; }

 private:
  ChannelPasses passes_;
  const void* const x_;
};

}  // namespace tileconv::cpu
