#include "cpu/runtime/threads.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <utility>
#include <vector>

#include "cpu/base/split.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// Waking a thread takes a few microseconds, and a task's set-up one or two.
constexpr double kLeastCyclesOfThread = 10e3;
constexpr double kShortestTaskCycles = 30e3;
constexpr double kWantedTasks = 64;

// A forked child inherits OpenMP's record of its threads but not the threads, and would wait for
// them for ever. So the forking thread first ends its team, and both sides start a new one. Where
// that fails, as it does within a parallel region or before OpenMP 5, the child runs on one thread.
thread_local bool ended_team = false;
std::atomic<bool> lost_team{false};

void end_team() {
  constexpr int kSoftPause = 1;
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  ended_team = !lost_team && pause != nullptr && pause(kSoftPause) == 0;
}
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(end_team, nullptr, [] { lost_team = !ended_team; });

// Each thread starts on a stretch of tasks of its own, so that neighbouring tiles share a cache and
// threads fault in different pages. Then it helps the others, which covers for a slow core and for
// threads that OpenMP didn't grant.
class TaskQueue {
 public:
  TaskQueue(Index tasks, int threads) : stretches_(threads) {
    for (int i = 0; i < threads; ++i) {
      const Range range = even_piece(tasks, threads, i);
      stretches_[i].next = range.begin;
      stretches_[i].end = range.end();
    }
  }

  // -1 when none is left. `finished` counts the stretches that this thread has found empty.
  Index take(int thread, int& finished) {
    for (; finished < std::ssize(stretches_); ++finished) {
      Stretch& stretch = stretches_[(thread + finished) % stretches_.size()];
      if (stretch.next.load(std::memory_order_relaxed) >= stretch.end) continue;
      const Index task = stretch.next.fetch_add(1, std::memory_order_relaxed);
      if (task < stretch.end) return task;
    }
    return -1;
  }

 private:
  struct alignas(64) Stretch {
    std::atomic<Index> next;
    Index end = 0;
  };
  std::vector<Stretch> stretches_;
};

using Worker = std::function<void(const NextTask&)>;

thread_local int simulated_team_size = 0;

// Each thread runs its own stretch, so its preparation counts in its first task and its clearing up
// in the last. Then the queue is played with those times.
void simulate(Index tasks, int threads, int team_size, const Worker& worker, Observation& seen) {
  const double start = omp_get_wtime();
  double last = start;
  const auto lap = [&last](double now = omp_get_wtime()) { return now - std::exchange(last, now); };
  std::vector<double> seconds(tasks);
  simulated_team_size = team_size;
  for (int thread = 0; thread < threads; ++thread) {
    const Range stretch = even_piece(tasks, threads, thread);
    Index next = stretch.begin;
    worker([&] {
      if (next > stretch.begin) seconds[next - 1] += lap();
      return next < stretch.end() ? next++ : -1;
    });
    seconds[stretch.end() - 1] += lap();
  }
  simulated_team_size = 0;
  TaskQueue queue(tasks, threads);
  std::vector<double> busy_until(threads);
  std::vector<int> finished(threads);
  for (Index left = tasks; left > 0; --left) {
    const auto thread = static_cast<int>(std::ranges::min_element(busy_until) - busy_until.begin());
    const double time = seconds[queue.take(thread, finished[thread])];
    busy_until[thread] += time;
    seen.task_seconds += time;
  }
  seen.schedule_seconds += std::ranges::max(busy_until);
  seen.serial_seconds -= omp_get_wtime() - start;  // The pass adds its whole time.
}

}  // namespace

Team Team::for_work(double cycles) const {
  Team team = *this;
  team.working = static_cast<int>(std::clamp<double>(cycles / kLeastCyclesOfThread, 1, working));
  return team;
}

void run_workers(Index tasks, Team team, const Worker& worker) {
  const auto working = static_cast<int>(std::min<Index>(tasks, team.working));
  if (working <= 1 || lost_team) {
    Index next = 0;
    return worker([&] { return next < tasks ? next++ : -1; });
  }
  if (Trace* trace = Trace::simulating()) {
    return simulate(tasks, working, team.size, worker, trace->seen);
  }
  TaskQueue queue(tasks, working);
  std::fenv_t caller_environment;  // Holds the denormal mode.
  std::fegetenv(&caller_environment);
  std::atomic<bool> failed{false};
  std::exception_ptr failure;

#pragma omp parallel num_threads(team.size)
  if (const int thread = omp_get_thread_num(); thread < working) {
    if (thread > 0) note("second thread");
    std::fenv_t own_environment;
    std::fegetenv(&own_environment);
    std::fesetenv(&caller_environment);
    int finished = 0;
    try {
      worker([&] { return failed ? -1 : queue.take(thread, finished); });
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    std::fesetenv(&own_environment);
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_task(Index tasks, Team team, const std::function<void(Index)>& run) {
  run_workers(tasks, team, [&run](const NextTask& next) {
    for (Index task = next(); task >= 0; task = next()) run(task);
  });
}

int current_team_size() { return std::max(omp_get_num_threads(), simulated_team_size); }

Index wanted_tasks(double cycles) {
  return static_cast<Index>(std::clamp(cycles / kShortestTaskCycles, 1.0, kWantedTasks));
}

}  // namespace tileconv::cpu
