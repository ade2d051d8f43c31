#pragma once

#include "aten/backend.h"

namespace tileconv::aten {

// Defined only in a build with CUDA kernels.
const Backend& cuda_backend();

}  // namespace tileconv::aten
