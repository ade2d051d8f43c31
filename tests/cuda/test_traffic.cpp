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
void check_traffic(Layer layer, double most_bank_passes, double most_sectors) {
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
        run_pass({layer.problem(), pass, {80, tf32}}, x, x + kApart, x + 2 * kApart, nullptr);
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
                1.1, 1.25);
}

TEST(traffic_of_a_depthwise_layer) {
  check_traffic({.batch = 2, .groups = 96, .input = {1, 56, 56}, .kernel = {1, 7, 7}}, 1.1, 1.7);
}

// In a contiguous tensor, neighbouring lanes hold different phases, whose segments share banks.
TEST(traffic_of_a_strided_depthwise_layer) {
  check_traffic({.groups = 96, .input = {1, 112, 112}, .kernel = {1, 3, 3}, .stride = 2}, 1.3, 1.5);
}

}  // namespace
}  // namespace tileconv::test
