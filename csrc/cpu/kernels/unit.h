// Decides whether a bfloat16 unit may be used. It asks nothing until a plan wants the unit.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "cpu/kernels/pairs.h"

namespace tileconv::cpu {

class Unit {
 public:
  // `grant` asks the OS for the unit, if that is needed.
  explicit Unit(const UnitKernels& kernels, bool (*grant)() = nullptr, const Unit* next = nullptr)
      : kernels(kernels), next(next), grant_(grant) {}

  // Whether it was granted, and then multiplied small integers exactly. The first answer stands.
  bool usable() const;

  const UnitKernels& kernels;
  const Unit* const next;  // To try in its place.

 private:
  bool (*const grant_)();
  mutable std::once_flag asked_;
  mutable bool usable_ = false;
};

// Null if the instruction set has none. `isa` is as for kernels_for.
const Unit* unit_for(const std::string& isa);

// Instruction sets for tests, whose units are slow, portable stand-ins. Any host runs them, but
// only if they are named.
std::vector<std::string> stand_in_isas();

}  // namespace tileconv::cpu
