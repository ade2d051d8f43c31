// Runs the passes on real memory: below autograd, autocast and every other dispatch key.
//
// A call's arguments are checked, and then it goes to our kernels or a hand-over to torch.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "aten/backend.h"
#include "aten/geometry.h"

namespace tileconv::aten {

// `bias` may be undefined.
TILECONV_API at::Tensor run_forward(const at::Tensor& input, const at::Tensor& weight,
                                    const at::Tensor& bias, const Settings& settings,
                                    const Overrides& overrides = {});

// The values of `input` are read for the weight's gradient alone, and those of `weight` for the
// input's.
TILECONV_API Gradients run_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                    const at::Tensor& weight, const Settings& settings,
                                    GradientMask mask, const Overrides& overrides = {});

// The same for real tensors whose arguments are already checked.
at::Tensor run_real_forward(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const Geometry& geometry,
                            const Overrides& overrides = {});
Gradients run_real_backward(const at::Tensor& grad_output, const at::Tensor& input,
                            const at::Tensor& weight, const Geometry& geometry, GradientMask mask,
                            const Overrides& overrides = {});

// For a caller that runs a pass itself. With `grads`, the problem is that of both gradients.
Problem problem_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output,
                   const Geometry& geometry, const Gradients& grads = {});

bool has_kernels(at::ScalarType type);

// Throws if the storage has shrunk under the tensor, as FSDP and others make it do.
void check_storage(const at::Tensor& tensor);

// In the place of a std::bad_alloc.
[[noreturn]] void report_no_scratch(const at::Tensor& input, const at::Tensor& weight);

// Replaces "auto" with what it means on CPU, in the whole process.
Algorithm on_cpu(Algorithm algorithm);
void set_cpu_algorithm(Algorithm algorithm);

// The plan, or why torch takes over. `pass` is as the user sees it, also in a transposed
// convolution. The upstream gradient is taken to be laid out like the output.
TILECONV_API std::variant<Plan, std::string> plan_pass(Pass pass, const at::Tensor& input,
                                                       const at::Tensor& weight,
                                                       const Settings& settings,
                                                       const Overrides& overrides = {});

// Those of cpu/kernels/isa.h, whose own symbols stay inside this library.
TILECONV_API std::vector<std::string> available_isas();
TILECONV_API std::string default_isa();
TILECONV_API double measure_fma_limit(int threads);

TILECONV_API bool has_cuda_kernels();

}  // namespace tileconv::aten
