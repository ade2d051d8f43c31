// Launches of any number of blocks, for one problem or for several phases at once.
//
// A kernel is a struct: its Arguments, kThreads, kResidentBlocks (on one multiprocessor, which caps
// its registers), kMaxSharedBytes, and run(arguments, block).
#pragma once

#include <algorithm>
#include <typeinfo>

#include "cuda/device.h"
#include "cuda/divisor.h"
#include "cuda/kernels.h"

namespace tileconv::cuda {

template <class Kernel>
void launch(const typename Kernel::Arguments& arguments, Index blocks, int shared_bytes,
            const Options& options, Index first_block = 0) {
  static_assert(sizeof(arguments) + sizeof(Index) <= 4096, "older drivers take no more");
  if (options.intercept &&
      options.intercept({typeid(Kernel).name(), std::as_bytes(std::span(&arguments, 1)),
                         first_block, blocks, Kernel::kThreads, shared_bytes})) {
    return;
  }
  for (Index done = 0; done < blocks; done += kMaxGridBlocks) {
    launch_grid<Kernel>(arguments, first_block + done, std::min(kMaxGridBlocks, blocks - done),
                        shared_bytes, options.stream);
  }
}

// Runs a reduce kernel, in which the split is the slowest digit of a block's index.
template <class Kernel>
PartialSums launch_splits(typename Kernel::Arguments plan, DType dtype, int shared_bytes,
                          const Options& options) {
  const Index blocks = plan.blocks / plan.sums.splits;
  return sum_in_rounds(
      dtype, plan.sums, options, [&](const PartialSums& sums, Index first, Index count) {
        plan.sums = sums;
        launch<Kernel>(plan, count * blocks, shared_bytes, options, first * blocks);
      });
}

// The kernel whose neighbouring blocks run Kernel on the same tile of different phases.
template <class Kernel>
struct Interleaved : Kernel {
  struct Arguments {
    typename Kernel::Arguments phases[kPhasesPerLaunch];
    Divisor count;
  };

  static TILECONV_DEVICE void run(const Arguments& arguments, Index block) {
    const auto& phase = arguments.phases[arguments.count.take_digit(block)];
    if (block < phase.blocks) Kernel::run(phase, block);
  }
};

// Each phase's arguments give its number of `blocks`.
template <class Kernel>
void launch_phases(std::span<const typename Kernel::Arguments> phases, int shared_bytes,
                   const Options& options) {
  typename Interleaved<Kernel>::Arguments arguments{.count = Divisor(std::ssize(phases))};
  std::copy(phases.begin(), phases.end(), arguments.phases);
  Index blocks = 0;
  for (const auto& phase : phases) blocks = std::max(blocks, phase.blocks);
  launch<Interleaved<Kernel>>(arguments, blocks * std::ssize(phases), shared_bytes, options);
}

}  // namespace tileconv::cuda
