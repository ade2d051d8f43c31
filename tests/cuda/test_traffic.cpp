// Bank conflicts and coalescing on typical layers, as the emulator counts them in a few blocks.
#include <cstdio>

#include "check.h"
#include "emulator/traffic.h"
#include "runtime.h"
#include "trial.h"

namespace tileconv::test {
namespace {

using emulator::Memory;

// Both limits are ratios to the ideal, for all kernels of a pass together.
void check_traffic(Layer layer, double most_bank_passes, double most_sectors, bool general = true) {
  const std::shared_ptr<std::byte> memory = allocate(std::size_t{2} << 30);  // Untouched: zeros.
  std::byte* const x = memory.get();
  constexpr std::size_t kApart = 1 << 29;
  double worst_banks = 0;
  double worst_sectors = 0;
  for (const auto& [dtype, tf32] :
       {std::pair{DType::float32, false}, {DType::float32, true}, {DType::bfloat16, false}}) {
    for (const bool channels_last : {false, true}) {
      for (const Pass pass : {Pass::forward, Pass::weight_gradient}) {
        layer.dtype = dtype;
        layer.channels_last = channels_last;
        emulator::traffic.clear();
        emulator::settings = {.counts_traffic = true, .last_blocks = 2};
        // Results go elsewhere: a NaN from the blocks that didn't run would be summed plainly.
        std::byte* const result = x + 3 * kApart;
        run_pass({layer.problem(), pass, {80, tf32, {}, general}}, x,
                 pass == Pass::forward ? x + kApart : result,
                 pass == Pass::forward ? result : x + 2 * kApart, nullptr);
        emulator::settings = {};
        worst_banks = std::max(worst_banks, total_traffic(Memory::shared).ratio());
        worst_sectors = std::max(worst_sectors, total_traffic(Memory::global).ratio());
      }
    }
  }
  std::printf("  at worst %.2f of the ideal bank passes, %.2f of the ideal sectors\n", worst_banks,
              worst_sectors);
  CHECK(worst_banks >= 1 && worst_banks <= most_bank_passes);
  CHECK(worst_sectors >= 1 && worst_sectors <= most_sectors);
}

// A window that starts off a sector's edge takes one sector more, so 1 is out of reach for those.
TEST(traffic_of_a_dense_layer) {
  check_traffic({.in_channels = 32, .out_channels = 128, .input = {1, 16, 16}, .kernel = {1, 3, 3}},
                1.05, 1.2);
}

TEST(traffic_of_a_depthwise_layer) {
  check_traffic({.batch = 2, .groups = 96, .input = {1, 56, 56}, .kernel = {1, 7, 7}}, 1.02, 1.65);
}

TEST(traffic_of_a_strided_depthwise_layer) {
  check_traffic({.groups = 96, .input = {1, 112, 112}, .kernel = {1, 3, 3}, .stride = 2}, 1.02,
                1.4);
  check_traffic({.groups = 96, .input = {1, 128, 128}, .kernel = {1, 7, 7}, .stride = 4}, 1.03, 2);
}

TEST(traffic_of_a_dilated_depthwise_layer) {
  check_traffic({.groups = 96, .input = {1, 64, 64}, .kernel = {1, 3, 3}, .dilation = 2}, 1.02,
                1.35);
  check_traffic({.groups = 96, .input = {1, 64, 64}, .kernel = {1, 3, 3}, .dilation = 4}, 1.02,
                1.35);
  check_traffic({.groups = 96, .input = {1, 64, 64}, .kernel = {1, 3, 3}, .dilation = 8}, 1.03,
                1.5);
}

// A warp can't share its 32 banks evenly among these numbers of segments.
TEST(traffic_of_steps_that_are_no_power_of_two) {
  check_traffic({.groups = 96, .input = {1, 96, 96}, .kernel = {1, 5, 5}, .stride = 3}, 1.25, 2);
  check_traffic({.groups = 96, .input = {1, 33, 33}, .kernel = {1, 3, 3}, .dilation = 6}, 1.25,
                1.45);
}

// X3D's: in bfloat16, a position's channels are aligned to 8 bytes alone.
TEST(traffic_of_channels_that_are_no_whole_chunks) {
  check_traffic({.groups = 108, .input = {16, 28, 28}, .kernel = {3, 3, 3}}, 1.02, 2.05);
}

TEST(traffic_of_the_masked_gemm) {
  check_traffic({.in_channels = 32, .out_channels = 128, .input = {1, 16, 16}, .kernel = {1, 3, 3}},
                1.07, 1.2, false);
}

TEST(traffic_of_stencils) {
  check_traffic({.batch = 2, .groups = 96, .input = {1, 56, 56}, .kernel = {1, 7, 7}}, 1.6, 2.15,
                false);
  check_traffic({.groups = 96, .input = {1, 112, 112}, .kernel = {1, 3, 3}, .stride = 2}, 1.55,
                1.45, false);
  check_traffic({.batch = 2, .groups = 576, .input = {1, 14, 14}, .kernel = {1, 3, 3}}, 2.1, 2.35,
                false);
}

}  // namespace
}  // namespace tileconv::test
