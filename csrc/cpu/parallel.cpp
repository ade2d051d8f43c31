#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <vector>

#include "cpu/split.h"

namespace tileconv::cpu {
namespace {

// Waking the other threads takes a few microseconds, and a task's set-up one or two.
constexpr double kParallelCycles = 20e3;
constexpr double kShortestTaskCycles = 30e3;
constexpr double kWantedTasks = 64;

// A forked child inherits OpenMP's record of its threads but not the threads, and would wait for
// them for ever.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Each thread starts on a stretch of tasks of its own, so that neighbouring tiles share a cache and
// threads fault in different pages. Then it helps the others, which covers for a slow core and for
// threads that OpenMP didn't grant.
struct alignas(64) Stretch {
  std::atomic<Index> next;
  Index end = 0;
};

}  // namespace

void run_workers(Index tasks, int threads, const std::function<void(const NextTask&)>& worker) {
  if (tasks <= 1 || threads <= 1 || forked) {
    Index next = 0;
    worker([&] { return next < tasks ? next++ : -1; });
    return;
  }
  std::vector<Stretch> stretches(threads);
  for (int i = 0; i < threads; ++i) {
    const Range range = even_piece(tasks, threads, i);
    stretches[i].next = range.begin;
    stretches[i].end = range.end();
  }
  std::fenv_t caller_environment;  // Holds the denormal mode.
  std::fegetenv(&caller_environment);
  std::atomic<bool> failed{false};
  std::exception_ptr failure;

  // Always the full team: libgomp would end the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
  {
    std::fenv_t own_environment;
    std::fegetenv(&own_environment);
    std::fesetenv(&caller_environment);
    const int first = omp_get_thread_num();
    int finished = 0;
    try {
      worker([&]() -> Index {
        for (; finished < threads && !failed; ++finished) {
          Stretch& stretch = stretches[(first + finished) % threads];
          const Index task = stretch.next.fetch_add(1, std::memory_order_relaxed);
          if (task < stretch.end) return task;
        }
        return -1;
      });
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    std::fesetenv(&own_environment);
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_task(Index tasks, int threads, const std::function<void(Index)>& run) {
  run_workers(tasks, threads, [&run](const NextTask& next) {
    for (Index task = next(); task >= 0; task = next()) run(task);
  });
}

Index wanted_tasks(double cycles) {
  return static_cast<Index>(std::clamp(cycles / kShortestTaskCycles, 1.0, kWantedTasks));
}

int threads_for(double cycles, int threads) { return cycles < kParallelCycles ? 1 : threads; }

}  // namespace tileconv::cpu
