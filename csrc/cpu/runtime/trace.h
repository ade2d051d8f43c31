// Lets a test or a benchmark see what the passes really do. While a Trace lives it sees those of
// all threads, so there is only one at a time, and it outlives the passes that it watches.
#pragma once

#include <map>
#include <string>

#include "core/index.h"

namespace tileconv::cpu {

struct Observation {
  std::map<std::string, Index> notes;  // How often each was made.
  // The seconds of all simulated tasks, and how long they would take with a core for each thread.
  double task_seconds = 0, schedule_seconds = 0;
};

struct Trace {
  // With `simulates`, the threads of a team take turns on the calling one, and are timed.
  explicit Trace(bool simulates = false);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace* current();

  const bool simulates;
  Observation seen;
};

// Says that a method or a variant runs. Without a Trace, it costs a call.
void note(const char* what);

}  // namespace tileconv::cpu
