// A Product that skips the zeros of a: see Zeros in kernels.h.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd/vector.h"

// It pays only on a CPU that can load a vector for each FMA.
#if defined(TILECONV_AVX512) || defined(TILECONV_AVX2)
#define TILECONV_SKIPS_ZEROS 1
#else
#define TILECONV_SKIPS_ZEROS 0
#endif

namespace tileconv::cpu::TILECONV_TARGET {

// Enough sums to hide an FMA's latency, as far as the registers hold them for two rows.
inline constexpr Index kSparseColumns = TILECONV_SKIPS_ZEROS ? 8 : 0;
inline constexpr Index kPairedColumns = smaller(kSparseColumns, (kVectorRegisters - 3) / 2);

template <class T>
void multiply_sparse(const Product& product);

}  // namespace tileconv::cpu::TILECONV_TARGET
