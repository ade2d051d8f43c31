// For tests on a machine without a GPU: lets the CPU follow a GPU's rules under "auto".
#pragma once

#include "aten/backend.h"
#include "aten/settings.h"

namespace tileconv::aten {

// The role is "gpu", "capturing gpu", "faulty gpu", or empty to end it. Each call forgets the
// verdicts of earlier checks, and no pass may be running.
TILECONV_API void rehearse(std::string_view role);

// Null unless a rehearsal is on.
const Backend* rehearsing_backend();

}  // namespace tileconv::aten
