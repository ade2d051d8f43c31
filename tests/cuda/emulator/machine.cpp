#include "machine.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

#include "fiber.h"
#include "traffic.h"

namespace tileconv::emulator {
namespace {

using cuda::kChunkBytes;
using cuda::kWarpSize;

// The CUDA programming guide's limits. From sm_80 on, sm_86 has the least shared memory.
constexpr int kMaxThreads = 1024;
constexpr Index kMaxBlocks = (Index{1} << 31) - 1;
constexpr int kSharedBytesOfTuring = 64 * 1024;
constexpr int kSharedBytesFromAmpere = 99 * 1024;

enum class State : std::uint8_t { ready, at_warp_instruction, at_barrier, done };

void run_thread();

struct Copy {
  void* target;
  std::array<std::byte, kChunkBytes> data;
  std::size_t bytes, group;
};

struct Thread {
  Fiber fiber{run_thread};
  State state = State::done;
  Where where;
  void (*instruction)(const WarpOperands&) = nullptr;
  void* operands = nullptr;
  std::deque<Copy> copies;
  std::size_t committed_groups = 0;
};

std::vector<std::unique_ptr<Thread>> threads;  // Kept from launch to launch.
alignas(128) std::byte shared[kSharedBytesFromAmpere];
std::size_t shared_bytes = 0;
Hazards hazards(sizeof(shared));
const std::function<void(Index)>* running_kernel = nullptr;
Index running_block = 0;
std::string failure;

Thread& self() { return *threads[running_thread]; }

void stop(State state, const Where& where) {
  self().state = state;
  self().where = where;
  Fiber::yield();
}

void run_thread() {
  while (true) {
    (*running_kernel)(running_block);
    // It could land in the shared memory of the next block.
    if (!self().copies.empty()) fail("missing wait: a copy outlives its thread", Where::current());
    stop(State::done, Where());
  }
}

std::vector<Index> in_order(Index count) {
  static std::minstd_rand random;
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == Order::descending) std::ranges::reverse(order);
  if (settings.order == Order::shuffled) std::ranges::shuffle(order, random);
  return order;
}

// Threads that wait for each other must all have stopped at the same place.
void require_together(const Thread& one, const Thread& other) {
  if (one.state == other.state && one.where.line() == other.where.line()) return;
  throw Fault("deadlock: not all threads arrive at " +
              describe(one.state == State::done ? other.where : one.where));
}

// Until a barrier or the kernel's end.
void run_warp(Index warp) {
  const std::unique_ptr<Thread>* lanes = &threads[warp * kWarpSize];
  const std::vector<Index> order = in_order(kWarpSize);
  while (true) {
    WarpOperands operands;
    for (const Index lane : order) {
      running_thread = warp * kWarpSize + lane;
      lanes[lane]->fiber.resume();
      if (!failure.empty()) throw Fault(std::exchange(failure, ""));
      operands[lane] = lanes[lane]->operands;
    }
    for (const Index lane : order) require_together(*lanes[0], *lanes[lane]);
    if (lanes[0]->state != State::at_warp_instruction) break;
    lanes[0]->instruction(operands);
  }
  if (settings.counts_traffic) count_recorded_accesses();
}

void run_block(const Grid& grid) {
  std::memset(shared, kNanByte, shared_bytes);
  hazards.pass_barrier();
  while (true) {
    for (const Index warp : in_order(grid.threads / kWarpSize)) run_warp(warp);
    for (int i = 0; i < grid.threads; i += kWarpSize) require_together(*threads[0], *threads[i]);
    if (threads[0]->state == State::done) return;
    const std::string barrier = describe(threads[0]->where);
    barriers_seen.insert(barrier);
    if (barrier != settings.dropped_barrier) hazards.pass_barrier();
  }
}

void check_limits(const Grid& grid) {
  const int limit = settings.architecture < 80 ? kSharedBytesOfTuring : kSharedBytesFromAmpere;
  if (grid.blocks < 1 || grid.blocks > kMaxBlocks) throw Fault("launch limit: blocks");
  if (grid.threads < 1 || grid.threads > kMaxThreads || grid.threads % kWarpSize != 0) {
    throw Fault("launch limit: threads");
  }
  if (grid.shared_bytes > grid.reserved_bytes || grid.reserved_bytes > limit) {
    throw Fault("launch limit: shared memory");
  }
}

std::size_t shared_offset(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(shared);
}

void check_alignment(const void* address, std::size_t bytes, const Where& where) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) fail("misaligned access", where);
}

}  // namespace

void run_grid(const Grid& grid, const std::function<void(Index)>& kernel) {
  check_limits(grid);
  while (std::ssize(threads) < grid.threads) threads.push_back(std::make_unique<Thread>());
  shared_base = shared;
  shared_bytes = std::max(0, grid.shared_bytes - settings.missing_shared_bytes);
  running_kernel = &kernel;
  const Index count = std::min(grid.blocks, settings.last_blocks.value_or(grid.blocks));
  try {
    for (const Index block : in_order(count)) {
      running_block = grid.blocks - count + block;
      run_block(grid);
    }
  } catch (const Fault&) {
    threads.clear();  // They stand in the middle of the kernel.
    hazards = Hazards(sizeof(shared));
    throw;
  }
}

std::string describe(const Where& where) {
  const std::string_view path = where.file_name();
  return std::string(path.substr(path.rfind('/') + 1)) + ":" + std::to_string(where.line());
}

void fail(const char* what, const Where& where) {
  failure = what + (" at " + describe(where));
  Fiber::yield();
}

void barrier(const Where& where) { stop(State::at_barrier, where); }

void join_warp(void (*instruction)(const WarpOperands&), void* operands, const Where& where) {
  self().instruction = instruction;
  self().operands = operands;
  stop(State::at_warp_instruction, where);
}

void check_shared(Access access, const void* address, std::size_t bytes, const Where& where) {
  const std::size_t offset = shared_offset(address);
  if (offset >= shared_bytes || offset + bytes > shared_bytes) {
    fail("access outside the block's shared memory", where);
  }
  check_alignment(address, bytes, where);
  if (const char* hazard = hazards.note(access, offset, bytes, running_thread)) fail(hazard, where);
  if (settings.counts_traffic) record_access(Memory::shared, address, bytes, where);
}

void check_global(const void* address, std::size_t bytes, bool valid, const Where& where) {
  if (valid) check_alignment(address, bytes, where);
  if (settings.counts_traffic)
    record_access(Memory::global, valid ? address : nullptr, bytes, where);
}

void start_copy(void* target, const void* piece, std::size_t bytes) {
  Copy& copy = self().copies.emplace_back(Copy{target, {}, bytes, self().committed_groups});
  std::memcpy(copy.data.data(), piece, bytes);
}

void commit_copies() { ++self().committed_groups; }

void wait_copies(std::size_t pending_groups) {
  std::deque<Copy>& copies = self().copies;
  pending_groups += settings.extra_pending_groups;
  while (!copies.empty() && copies.front().group + pending_groups < self().committed_groups) {
    std::memcpy(copies.front().target, copies.front().data.data(), copies.front().bytes);
    hazards.land_copy(shared_offset(copies.front().target), copies.front().bytes);
    copies.pop_front();
  }
}

}  // namespace tileconv::emulator
