// Lets the caller stop long work, as for Ctrl-C.
#pragma once

#include "core/index.h"

namespace tileconv::sampler {

class Interrupt {
 public:
  // `check` throws to stop the work.
  explicit Interrupt(void (*check)() = nullptr) : check_(check) {}

  // Long loops report their steps here.
  void tick(Index steps = 1) {
    steps_left_ -= steps;
    if (steps_left_ > 0) return;
    steps_left_ = kStepsBetweenChecks;
    if (check_ != nullptr) check_();
  }

 private:
  // A few to a few hundred milliseconds. A check may have to wait 5 ms for Python's lock.
  static constexpr Index kStepsBetweenChecks = Index{1} << 20;

  void (*check_)();
  Index steps_left_ = kStepsBetweenChecks;
};

}  // namespace tileconv::sampler
