// Gives a result its start where a rewrite leaves parts of it without terms.
#pragma once

#include "cpu/runtime/threads.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {

// Sets each element to its channel's bias, or to zero if that is null.
void fill(const View& view, Address bias, Team team);
double fill_cycles(const TensorLayout& tensor);

}  // namespace tileconv::cpu
