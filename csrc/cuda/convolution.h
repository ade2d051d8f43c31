// The passes on a CUDA device. This header needs neither the CUDA toolkit nor torch.
//
// The contract is that of cpu/plan/pass_plan.h, with device pointers. A pass only queues kernels on
// the stream: it never synchronises, so a CUDA graph can capture it. The stream's device must be
// current. A launch that fails throws std::runtime_error.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "core/plan.h"
#include "core/problem.h"

namespace tileconv::cuda {

struct Launch {
  const char* kernel;  // The mangled name of its type.
  std::span<const std::byte> arguments;
  Index first_block, blocks;
  int threads, shared_bytes;
};

struct Options {
  int architecture = 0;  // From current_architecture().
  bool allow_tf32 = false;
  std::optional<Family> family;  // For tests: used wherever it can run the problem.
  bool general_only = false;     // For tests: neither the stencils nor the masked GEMM.
  void* stream = nullptr;        // A cudaStream_t.
  // For a weight gradient's partial sums. Two copies of the weights are taken if that is more.
  Index most_sum_bytes = Index{128} << 20;
  // Gives scratch, aligned to 16 bytes. A pass is done with one piece when it asks for the next or
  // returns, though only in the stream's order.
  std::function<void*(Index bytes)> allocate;
  // For tests: sees each launch first, and keeps it from the device by returning true.
  std::function<bool(const Launch&)> intercept;
};

// The architecture of the code that this build runs on the current device, such as 80 for sm_80,
// or 0 if it holds none that the device and its driver can run.
int current_architecture();

// Runs work that may wait for the stream, without harm to a graph that another thread captures.
// If the stream itself is being captured, it runs nothing and returns false.
bool run_outside_capture(void* stream, const std::function<void()>& work);

// Family::direct is the implicit GEMM, and `tasks` counts thread blocks.
Plan plan(const Problem& problem, Pass pass, const Options& options);

void forward(const Problem& problem, const void* x, const void* w, const void* bias, void* y,
             const Options& options);
void input_gradient(const Problem& problem, const void* y, const void* w, const void* bias, void* x,
                    const Options& options);
void weight_gradient(const Problem& problem, const void* x, const void* y, void* w, void* bias,
                     const Options& options);
void bias_gradient(const Problem& problem, const void* y, void* bias, const Options& options);

}  // namespace tileconv::cuda
