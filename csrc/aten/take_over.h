// Puts our passes behind torch's own convolution operators on CPU, for tileconv.enable.
//
// They lie below autograd and every other dispatch key, so all that is above still sees torch's
// operators. Both functions may be called while other threads are inside a convolution.
#pragma once

#include <optional>
#include <string_view>

#include "aten/settings.h"

namespace tileconv::aten {

// With no algorithm, the dispatcher is again as torch set it up.
TILECONV_API void take_over(std::optional<std::string_view> algorithm);

// Comes before the process's algorithm in the calls that this thread makes of torch's operators,
// unless it is "auto".
TILECONV_API void set_thread_algorithm(std::string_view algorithm);

}  // namespace tileconv::aten
