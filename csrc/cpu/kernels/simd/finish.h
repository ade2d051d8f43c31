// A Finish, applied to sums that are still in registers. kernels.h has the contract.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd/functions.h"

namespace tileconv::cpu::TILECONV_TARGET {

template <class T, int kCount>
TILECONV_INLINE void clamp(const Finish& finish, Vector<T> (&sums)[kCount]) {
  if (!finish.clamps) return;
  const T low = finish.bounds.low, high = finish.bounds.high;
  TILECONV_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = at_least<T>(low, sums[i]);
  if (high == __builtin_inf()) return;
  TILECONV_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = at_most<T>(high, sums[i]);
}

}  // namespace tileconv::cpu::TILECONV_TARGET
