// Chooses the method of a job, from a small model of what each would cost.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/unit.h"
#include "cpu/plan/methods.h"
#include "cpu/plan/options.h"

namespace tileconv::cpu {

struct Candidate {
  const Method* method;
  Estimate estimate;
};

// The methods that may run the job, the one to take first. Only a sweep can have none.
std::vector<Candidate> rank_methods(const Job& job, const Options& options);
// Likewise with this bfloat16 unit, or those after it, in place of the instruction set's.
std::vector<Candidate> rank_methods(Job job, const Options& options, const Unit* unit);

// Whether the options ask for another method.
bool overruled(const Method& method, const Options& options);

std::unique_ptr<Driver> plan_driver(Job job, const Candidate& candidate);

// For `explain`: the first of these, and what its best rival would have cost.
std::string reason_for(const std::vector<Candidate>& ranked);

}  // namespace tileconv::cpu
