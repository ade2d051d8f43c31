// Lets a test or a benchmark see what the passes really do. While a Trace lives it sees those of
// all threads, so there is only one at a time, and it outlives the passes that it watches.
#pragma once

#include <map>
#include <string>

#include "core/index.h"

namespace tileconv::cpu {

struct Observation {
  std::map<std::string, Index> notes;  // How often each was made.
  // Of a simulation: the seconds of the passes' serial parts and of all their tasks, and how long
  // the tasks would take with a core for each thread.
  double serial_seconds = 0, task_seconds = 0, schedule_seconds = 0;
};

struct Trace {
  // With `simulates`, the threads of a team take turns on the calling one, and are timed. Nothing
  // is noted then, since that would be timed too.
  explicit Trace(bool simulates = false);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace* noting();
  static Trace* simulating();  // Sees just the calling thread.

  Observation seen;
};

// Says that a method or a variant runs. Without a Trace, it costs a call.
void note(const char* what);

}  // namespace tileconv::cpu
