// A GPU on the host: a fiber for each thread, one block at a time.
//
// It is as unkind as the CUDA model allows. Shared memory starts as NaN, and an asynchronous copy
// delivers only at its wait. A warp runs as far as it can before another moves, and the order of
// blocks, warps and lanes is a setting. What CUDA leaves undefined throws Fault: a race in shared
// memory does so in any order. AddressSanitizer watches global memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <source_location>
#include <stdexcept>
#include <string>

#include "cuda/elements.h"
#include "hazards.h"

namespace tileconv::emulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Memory that is filled with it holds NaN, in every element type.
inline constexpr int kNanByte = 0xff;

enum class Order : std::uint8_t { ascending, descending, shuffled };
inline constexpr std::array kOrders = {Order::ascending, Order::descending, Order::shuffled};

struct Settings {
  Order order = Order::ascending;
  int architecture = 80;
  bool counts_traffic = false;
  std::optional<Index> last_blocks;  // Runs only the end of each grid, which may then be huge.

  // Faults to plant in sound kernels. A dropped barrier, one of `barriers_seen`, counts for nothing
  // in the search for races. Threads still meet there, or they would follow unwritten offsets.
  std::string dropped_barrier;
  std::size_t extra_pending_groups = 0;  // Each wait leaves this many more copies on their way.
  int missing_shared_bytes = 0;
};
inline Settings settings;

// As "file:line".
inline std::set<std::string> barriers_seen;

struct Grid {
  Index blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int reserved_bytes = 0;  // What the kernel asks of cudaFuncSetAttribute.
};

// Runs `kernel(block)` on every thread.
void run_grid(const Grid& grid, const std::function<void(Index)>& kernel);

// The rest is for running threads.
using Where = std::source_location;

inline unsigned running_thread = 0;
inline std::byte* shared_base = nullptr;

std::string describe(const Where& where);

// It never returns, but [[noreturn]] would make AddressSanitizer sweep a stack it doesn't know.
void fail(const char* what, const Where& where);
void barrier(const Where& where);

// Waits until all 32 lanes are here. Then `instruction` runs once, on the operands of them all.
using WarpOperands = std::array<void*, cuda::kWarpSize>;
void join_warp(void (*instruction)(const WarpOperands&), void* operands, const Where& where);

void check_shared(Access access, const void* address, std::size_t bytes, const Where& where);
// An access that isn't valid only keeps the lane in step, for the traffic count.
void check_global(const void* address, std::size_t bytes, bool valid, const Where& where);

void start_copy(void* target, const void* piece, std::size_t bytes);
void commit_copies();
void wait_copies(std::size_t pending_groups);

}  // namespace tileconv::emulator
