// The launchers of the two primitives, correlate and reduce, in each family.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "cuda/convolution.h"
#include "cuda/masked_gemm_plan.h"
#include "cuda/partial_sums.h"
#include "cuda/stencil_plan.h"

namespace tileconv::cuda {

// A forward pass, or one phase of an input gradient.
struct Correlation {
  Problem problem;
  const void* x = nullptr;
  const void* w = nullptr;
  const void* bias = nullptr;
  void* y = nullptr;
};

// Phases share a launch, tile by tile, so that their interleaved results meet in L2 and reach
// memory as whole sectors. Four cover stride 2 in 2-D, and fit the 4 KB of a kernel's arguments.
inline constexpr int kPhasesPerLaunch = 4;

// They take at most kPhasesPerLaunch phases of one problem, none with an empty result. The GEMM
// runs any problem. The depthwise family may decline one, and has then launched nothing.
void correlate_gemm(std::span<const Correlation> phases, const Options& options);
bool correlate_depthwise(std::span<const Correlation> phases, const Options& options);

PartialSums reduce_gemm(const Problem& problem, const void* x, const void* y,
                        const Options& options);
std::optional<PartialSums> reduce_depthwise(const Problem& problem, const void* x, const void* y,
                                            const Options& options);

// The lean kernels of each family, for the problems that their planners accept.
void correlate_masked(std::span<const MaskedCorrelation> phases, const GemmVariant& variant,
                      const Options& options);
PartialSums reduce_masked(const MaskedReduction& plan, const GemmVariant& variant,
                          const Options& options);
void correlate_stencil(const StencilPlan& plan, const Options& options);
PartialSums reduce_stencil(const StencilPlan& plan, const Options& options);

// Queues the kernel that makes `count` splits from `first` on.
using MakeSplits = std::function<void(const PartialSums& sums, Index first, Index count)>;

// Takes the scratch, and has every split made. Returns those that are left to merge.
PartialSums sum_in_rounds(DType dtype, PartialSums sums, const Options& options,
                          const MakeSplits& make_splits);

// Adds up the splits in a fixed order, and rounds once. `bias` may be null.
void merge_partial_sums(const Problem& problem, const PartialSums& sums, void* w, void* bias,
                        const Options& options);

}  // namespace tileconv::cuda
