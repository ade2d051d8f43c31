// The cost model. Its unit is the time of one vector FMA, which it calls a cycle.
#pragma once

#include <optional>

#include "cpu/job.h"

namespace tileconv::cpu {

// Nothing if the family can't run the job. It ignores the job's own lanes.
std::optional<double> estimate_cycles(const Job& job, Pass pass, Family family, Lanes lanes);

}  // namespace tileconv::cpu
