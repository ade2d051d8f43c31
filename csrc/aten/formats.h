// Chooses between contiguous and channels-last results.
#pragma once

#include <ATen/core/Tensor.h>

#include "aten/settings.h"

namespace tileconv::aten {

// For our operators: channels-last if either operand is. Sizes may be symbolic, and depend on data.
at::MemoryFormat our_format(const at::Tensor& input, const at::Tensor& weight);

// What the CPU backend that torch would pick gives its output and gradients. The arguments are
// checked. In 1-D, ChannelsLast stands for channels that lie side by side.
at::MemoryFormat stock_format(const at::Tensor& input, const at::Tensor& weight,
                              const Settings& settings);

}  // namespace tileconv::aten
