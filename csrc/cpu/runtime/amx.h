// Linux ends a process that uses AMX without its permission.
#pragma once

namespace tileconv::cpu {

// Asks for it, for all threads and for good. Signal stacks must from then on have room for the
// tiles, and Linux refuses if one that exists has none.
bool request_amx();

}  // namespace tileconv::cpu
