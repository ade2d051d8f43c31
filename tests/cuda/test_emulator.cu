// The emulator must catch the faults that it is there for, in small kernels and in the real ones.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>

#include "check.h"
#include "small_kernel.h"
#include "trial.h"

namespace tileconv::test {
namespace {

using namespace cuda;
using emulator::settings;

// What `run` throws, or "". The emulator's settings are plain again afterwards.
std::string fault_of(const std::function<void()>& run) {
  std::string fault;
  try {
    run();
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  settings = {};
  return fault;
}

enum class Slip : std::uint8_t {
  none,
  no_barrier_before_reading,
  no_barrier_before_refilling,
  no_wait,
  no_commit,
  wait_after_the_barrier,
  reads_past_shared_memory,
  reads_past_what_was_loaded,
  reads_past_the_tensor,
  misaligned_copy,
  barrier_for_some,
  mma_for_some,
};

// Twice, it copies a tile of 64 chunks and adds it in reverse order. A 65th chunk is spare.
template <Slip kSlip>
struct AddsTiles : SmallKernel<float, float, 64, 65 * kChunkBytes> {
  static void run(const Arguments& arguments, Index /*block*/) {
    Chunk<float>* const tile = shared<Chunk<float>>();
    const unsigned thread = thread_index();
    float sum = 0;
    for (int step = 0; step < 2; ++step) {
      const float* source = arguments.in + 4 * (64 * step + thread);
      if (kSlip == Slip::reads_past_the_tensor) source += 4;
      copy_async(tile + thread, source + (kSlip == Slip::misaligned_copy ? 1 : 0), true);
      if (kSlip != Slip::no_commit) commit_copies();
      if (kSlip != Slip::no_wait && kSlip != Slip::wait_after_the_barrier) wait_copies<0>();
      if (kSlip != Slip::no_barrier_before_reading) barrier();
      if (kSlip == Slip::wait_after_the_barrier) wait_copies<0>();
      const int last = 63 + (kSlip == Slip::reads_past_what_was_loaded ? 1 : 0) +
                       (kSlip == Slip::reads_past_shared_memory ? 2 : 0);
      sum += load_shared(tile + last - thread).at[0];
      if (kSlip == Slip::barrier_for_some && thread < 32) barrier();
      if (kSlip == Slip::mma_for_some && thread % 2 == 0) {
        float c[4] = {};
        multiply_matrices<Float16>(c, {}, 0, 0);
      }
      if (kSlip != Slip::no_barrier_before_refilling) barrier();
    }
    store_global(arguments.out + thread, sum);
  }
};

template <Slip kSlip>
std::string fault_in_small_kernel(int schedule) {
  return fault_of([&] {
    const auto sums = run_kernel<AddsTiles<kSlip>>(std::vector<float>(512, 1), 64, 1, schedule);
    if (sums != std::vector<float>(64, 2)) throw std::runtime_error("wrong sums");
  });
}

// In every order of threads, and not only in an unlucky one.
template <Slip kSlip>
void check_caught(const char* as) {
  for (int schedule = 0; schedule < kSchedules; ++schedule) {
    const std::string fault = fault_in_small_kernel<kSlip>(schedule);
    CHECK(fault.starts_with(as), std::string("wanted ") + as + ", but got: " + fault);
  }
}

TEST(the_emulator_accepts_a_sound_kernel) {
  for (int i = 0; i < kSchedules; ++i) CHECK(fault_in_small_kernel<Slip::none>(i).empty());
}

TEST(the_emulator_catches_a_missing_barrier) {
  check_caught<Slip::no_barrier_before_reading>("missing barrier");
  check_caught<Slip::no_barrier_before_refilling>("missing");
}

TEST(the_emulator_catches_a_missing_wait) {
  check_caught<Slip::no_wait>("missing wait");
  check_caught<Slip::no_commit>("missing wait");
  check_caught<Slip::wait_after_the_barrier>("missing wait");
}

TEST(the_emulator_catches_a_read_outside_the_tile) {
  check_caught<Slip::reads_past_shared_memory>("access outside");
  check_caught<Slip::reads_past_what_was_loaded>("wrong sums");
}

TEST(the_emulator_catches_misalignment_and_deadlock) {
  check_caught<Slip::misaligned_copy>("misaligned");
  check_caught<Slip::barrier_for_some>("deadlock");
  check_caught<Slip::mma_for_some>("deadlock");
}

TEST(address_sanitizer_catches_a_read_outside_the_tensor) {
  std::FILE* const report = std::tmpfile();
  CHECK(report != nullptr);
  const pid_t child = fork();
  if (child == 0) {
    dup2(fileno(report), STDERR_FILENO);
    fault_in_small_kernel<Slip::reads_past_the_tensor>(0);
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  std::rewind(report);
  std::string text(1000, ' ');
  text.resize(std::fread(text.data(), 1, text.size(), report));
  std::fclose(report);
  CHECK(status != 0 && text.find("heap-buffer-overflow") != std::string::npos, text);
}

TEST(the_emulator_holds_launches_to_the_limits_of_each_architecture) {
  const auto refuses = [](int architecture, const emulator::Grid& grid) {
    settings.architecture = architecture;
    return fault_of([&] { emulator::run_grid(grid, [](Index) {}); }).starts_with("launch limit");
  };
  CHECK(!refuses(75, {1, 1024, 64 << 10, 64 << 10}) && refuses(75, {1, 32, 65 << 10, 65 << 10}));
  CHECK(!refuses(80, {1, 32, 99 << 10, 99 << 10}) && refuses(80, {1, 32, 100 << 10, 100 << 10}));
  CHECK(refuses(80, {1, 32, 50 << 10, 49 << 10}));
  CHECK(refuses(80, {1, 1056}) && refuses(80, {0, 32}) && refuses(80, {Index{1} << 31, 32}));
}

// Notes the last block of each grid that it is launched in.
struct NotesItsBlock : SmallKernel<int, int, 32> {
  static inline std::set<Index> blocks;
  static void run(const Arguments& /*arguments*/, Index block) { blocks.insert(block); }
};

TEST(a_launch_of_too_many_blocks_becomes_several) {
  const std::string fault = fault_of([] {
    settings.last_blocks = 1;
    launch<NotesItsBlock>({}, 2 * kMaxGridBlocks + 5, 0, {});
  });
  const std::set<Index> last = {kMaxGridBlocks - 1, 2 * kMaxGridBlocks - 1, 2 * kMaxGridBlocks + 4};
  CHECK(fault.empty() && NotesItsBlock::blocks == last, fault);
}

// Between them, they pass each barrier of the real kernels, and need it.
std::vector<Trial> real_trials() {
  const Layer dense{DType::float16, true, 3, 1, 16, 64, {1, 14, 14}, {1, 3, 3}};
  const Layer long_kernel{DType::float32, false, 1, 4, 1, 1, {1, 1, 600}, {1, 1, 300}};
  const Layer many_tiles{DType::float32, false, 8, 8, 1, 1, {1, 10, 16}, {1, 3, 3}};
  const Layer stencil{DType::float32, false, 2, 32, 1, 1, {1, 10, 16}, {1, 3, 3}};
  const Options general{.architecture = 80, .general_only = true};
  return {{stencil.problem(), Pass::forward, {80}},
          {stencil.problem(), Pass::weight_gradient, {80}},
          {dense.problem(), Pass::forward, {80}},
          {dense.problem(), Pass::weight_gradient, {80}},
          {dense.problem(), Pass::forward, general},
          {dense.problem(), Pass::weight_gradient, general},
          {long_kernel.problem(), Pass::forward, general},
          {many_tiles.problem(), Pass::weight_gradient, general},
          {Layer{.input = {1, 1, 9000}}.problem(), Pass::weight_gradient, general}};
}

std::string fault_in_real_kernel(const Trial& trial) {
  Random random(0);
  return fault_of([&] { check_trial(trial, random, Values::integers); });
}

TEST(the_emulator_misses_no_barrier_that_is_taken_out_of_the_real_kernels) {
  emulator::barriers_seen.clear();
  for (const Trial& trial : real_trials()) CHECK(fault_in_real_kernel(trial).empty());
  const std::set<std::string> barriers = emulator::barriers_seen;
  CHECK(barriers.size() >= 20, std::to_string(barriers.size()));
  for (const std::string& barrier : barriers) {
    const bool caught = std::ranges::any_of(real_trials(), [&](const Trial& trial) {
      settings.dropped_barrier = barrier;
      return fault_in_real_kernel(trial).starts_with("missing");
    });
    CHECK(caught, barrier);
  }
}

TEST(the_emulator_catches_a_short_wait_or_a_short_tile_in_the_real_kernels) {
  for (const Trial& trial : real_trials()) {
    // More than the padding at the end of any tile.
    settings.missing_shared_bytes = 256;
    CHECK(fault_in_real_kernel(trial).starts_with("access outside"), describe(trial));
    const Family family = plan(trial.problem, trial.pass, trial.options).family;
    if (family == Family::depthwise && trial.options.general_only) continue;  // It has no copies.
    settings.extra_pending_groups = 1;
    CHECK(fault_in_real_kernel(trial).starts_with("missing wait"), describe(trial));
  }
}

}  // namespace
}  // namespace tileconv::test
