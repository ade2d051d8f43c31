// Runs independent tasks on OpenMP's threads. Which thread runs a task never changes its result.
#pragma once

#include <functional>

#include "core/index.h"

namespace tileconv::cpu {

// OpenMP is always asked for all `size` threads, since libgomp would end those that a smaller team
// leaves out. Only `working` of them take tasks.
struct Team {
  explicit Team(int threads) : size(threads), working(threads) {}
  // With no more threads at work than this many cycles feed.
  Team for_work(double cycles) const;
  // Likewise for copying this much from beyond a core's own caches: a cycle for every two bytes.
  Team for_bytes(Index bytes) const { return for_work(static_cast<double>(bytes) / 2); }

  int size, working;
};

// Returns the calling thread's next task, or -1 when there are none left.
using NextTask = std::function<Index()>;

// Calls `worker` at most once on each thread. An exception stops the other tasks, and is thrown
// again in the caller.
void run_workers(Index tasks, Team team, const std::function<void(const NextTask&)>& worker);

// For tasks that need no state of their own.
void for_each_task(Index tasks, Team team, const std::function<void(Index)>& run);

// Makes a Worker(shared...) on each thread, and calls its run(task).
template <class Worker, class... Shared>
void run_tasks(Index tasks, Team team, Shared&... shared) {
  run_workers(tasks, team, [&](const NextTask& next) {
    Index task = next();
    if (task < 0) return;
    Worker worker(shared...);
    for (; task >= 0; task = next()) worker.run(task);
  });
}

// The threads of the team that the caller is working in: 1 outside any.
int current_team_size();

// Every plan offers 64 tasks, unless they would be too short to be worth a thread.
Index wanted_tasks(double cycles);

}  // namespace tileconv::cpu
