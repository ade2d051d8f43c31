// What the code assumes of the caches. It never asks the host: a plan must be the same everywhere.
#pragma once

#include "core/index.h"

namespace tileconv::cpu {

inline constexpr Index kCacheLine = 64;

}  // namespace tileconv::cpu
