// Counts bank conflicts and sectors, by the rules of the CUDA programming guide.
//
// The n-th access that each lane of a warp makes from one line of source, between two barriers,
// counts as one instruction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include "machine.h"

namespace tileconv::emulator {

enum class Memory : std::uint8_t { shared, global };

// Passes over the 32 banks of shared memory, or 32-byte sectors of global memory.
struct Traffic {
  Index actual = 0;
  Index ideal = 0;  // Without conflicts, or for the same bytes side by side.

  double ratio() const { return static_cast<double>(actual) / static_cast<double>(ideal); }
};

// By "file:line". A test clears it, and sets Settings::counts_traffic.
inline std::map<Memory, std::map<std::string, Traffic>> traffic;

Traffic total_traffic(Memory memory);

// A null address stands for a lane that sits the instruction out.
void record_access(Memory memory, const void* address, std::size_t bytes, const Where& where);
void count_recorded_accesses();

}  // namespace tileconv::emulator
