// Runs one pass on the device, through the real launchers, and checks it against float64.
#pragma once

#include <string>

#include "cuda/convolution.h"
#include "pass_case.h"

namespace tileconv::test {

struct Trial {
  Problem problem;
  Pass pass = Pass::forward;
  cuda::Options options;
};

std::string describe(const Trial& trial);

// The pointers are the device's.
void run_pass(const Trial& trial, void* x, void* w, void* y, void* bias);

// Shows the launches of a pass, and runs none. x, w, y, the bias and the scratch lie at 1 to 5
// times 2^40. An input gradient has no bias.
void for_each_launch(Trial trial, const std::function<void(const cuda::Launch&)>& visit);

// TILECONV_TEST_SEED gives other problems, for a longer search.
std::uint64_t seed();

// Throws if a result is wrong, or if its bits differ between so many schedules.
void check_trial(const Trial& trial, Random& random, Values values, int schedules = 1);

// A layer as torch lays it out, by default with "same" padding before any stride.
struct Layer {
  DType dtype = DType::float32;
  bool channels_last = false;
  Index batch = 1, groups = 1, in_channels = 1, out_channels = 1;  // Channels are a group's.
  Extents input{1, 1, 1}, kernel{1, 1, 1};
  Index stride = 1, dilation = 1;
  std::optional<Index> pad;

  Problem problem() const;
};

inline constexpr std::array kPasses = {Pass::forward, Pass::input_gradient, Pass::weight_gradient};

}  // namespace tileconv::test
