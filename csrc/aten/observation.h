// cpu/runtime/trace.h, for the Python module: the CPU code's own symbols stay inside this library.
#pragma once

#include <functional>

#include "aten/settings.h"
#include "cpu/runtime/trace.h"

namespace tileconv::aten {

TILECONV_API cpu::Observation observe(const std::function<void()>& call, bool simulates);
TILECONV_API Index held_scratch_bytes();

}  // namespace tileconv::aten
