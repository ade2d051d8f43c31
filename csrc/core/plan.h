// How one pass will run, as a printable value.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/problem.h"

namespace tileconv {

enum class Family : std::uint8_t { direct, depthwise, winograd };

inline constexpr std::array kFamilies = {Family::direct, Family::depthwise, Family::winograd};

inline constexpr std::array<std::string_view, kFamilies.size()> kFamilyNames = {
    "direct", "depthwise", "winograd"};
static_assert(!kFamilyNames.back().empty());

constexpr std::string_view name(Family family) { return kFamilyNames.at(static_cast<int>(family)); }

// An amount of one kind of work, and the cycles that each unit of it takes.
struct CostTerm {
  const char* work;
  double rate, amount;
};

// It depends on the problem and the instruction set alone: never on threads, caches or timing.
struct Plan {
  Family family = Family::direct;
  std::string tiles;           // The tile sizes, in words.
  std::string reason;          // Why this family.
  double multiplications = 0;  // Of the direct method, padding included. On CPU only.
  Index tasks = 0;             // That can run at once.
  Index thread_bytes = 0;      // Scratch for each thread.
  Index shared_bytes = 0;      // Scratch for all threads: packed weights or partial sums.
  std::vector<CostTerm> cost;  // What the planner expects it to take. On CPU only.
};

}  // namespace tileconv
