// Runs independent tasks on OpenMP's threads. Which thread runs a task never changes its result.
#pragma once

#include <functional>

#include "core/index.h"

namespace tileconv::cpu {

// Returns the calling thread's next task, or -1 when there are none left.
using NextTask = std::function<Index()>;

// Calls `worker` at most once on each thread. An exception stops the other tasks, and is thrown
// again in the caller.
void run_workers(Index tasks, int threads, const std::function<void(const NextTask&)>& worker);

// For tasks that need no state of their own.
void for_each_task(Index tasks, int threads, const std::function<void(Index)>& run);

// Makes a Worker(shared) on each thread, and calls its run(task).
template <class Worker, class Shared>
void run_tasks(Index tasks, int threads, Shared& shared) {
  run_workers(tasks, threads, [&shared](const NextTask& next) {
    Index task = next();
    if (task < 0) return;
    Worker worker(shared);
    for (; task >= 0; task = next()) worker.run(task);
  });
}

// Every plan offers 64 tasks, unless they would be too short to be worth a thread.
Index wanted_tasks(double cycles);

// One thread for work that would be over before the others had woken.
int threads_for(double cycles, int threads);

}  // namespace tileconv::cpu
