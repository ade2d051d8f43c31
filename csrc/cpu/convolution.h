// The passes on CPU. Every function is safe to call from several threads at once.
//
// The caller has checked the problem. Any size may be 0, and every element of the result is
// written. A result must not overlap itself or an input. A bias is contiguous, has the problem's
// dtype, and may be null. Scratch that can't be had throws std::bad_alloc.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "core/plan.h"
#include "core/problem.h"
#include "cpu/lanes.h"

namespace tileconv::cpu {

struct Options {
  Algorithm algorithm = Algorithm::automatic;
  int threads = 1;
  std::optional<Family> family;  // For tests: used wherever it can run the problem.
  std::string isa;               // For tests: one of available_isas(), or empty for default_isa().
  std::optional<Lanes> lanes;    // For tests: used wherever the family has them.
};

// The instruction sets that this build can run on this host, the best first.
std::vector<std::string> available_isas();
// The best one, or TILECONV_ISA. Throws std::invalid_argument if that isn't available.
const std::string& default_isa();

Plan plan(const Problem& problem, Pass pass, const Options& options);

void forward(const Problem& problem, const void* x, const void* w, const void* bias, void* y,
             const Options& options);
// The bias, over x's channels, is that of a transposed convolution.
void input_gradient(const Problem& problem, const void* y, const void* w, const void* bias, void* x,
                    const Options& options);
// `bias` receives y's sum for each channel.
void weight_gradient(const Problem& problem, const void* x, const void* y, void* w, void* bias,
                     const Options& options);
// The same sums alone. It reads y's sizes and strides from the problem, and nothing of x or w.
void bias_gradient(const Problem& problem, const void* y, void* bias, const Options& options);

// What input_gradient and weight_gradient write, in one sweep, for the layers where that pays. If
// it returns false, call those two instead.
bool try_both_gradients(const Problem& problem, const void* x, const void* w, const void* y,
                        const GradientBuffers& gradients, const Options& options);

// Call on a fresh result before a pass writes it: a large one then faults in huge pages.
void advise_huge_pages(void* data, std::size_t bytes);

// The float32 FMA rate of the default instruction set on this many threads, in GFLOP/s.
double measure_fma_limit(int threads);

}  // namespace tileconv::cpu
