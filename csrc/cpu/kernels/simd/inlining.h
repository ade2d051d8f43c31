// For kernels that inline a long body into many loops.
#pragma once

#include "cpu/kernels/simd/vector.h"

#if defined(__SANITIZE_ADDRESS__)  // Checks in each copy would take minutes to compile.
#undef TILECONV_INLINE
#define TILECONV_INLINE inline
#define TILECONV_INLINED
#else
#define TILECONV_INLINED __attribute__((always_inline))  // For lambdas.
#endif
