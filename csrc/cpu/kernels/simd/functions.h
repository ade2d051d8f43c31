// Elementary functions of vectors. Every lane takes the same steps, and NaN gives NaN.
#pragma once

#include <cstdint>

#include "cpu/kernels/simd/vector.h"

namespace tileconv::cpu::TILECONV_TARGET {

template <class T>
inline constexpr bool kIsSingle = sizeof(T) == sizeof(float);

// x86 has instructions for just these two, which GCC doesn't find.
template <class T>
TILECONV_INLINE Vector<T> at_least(T bound, Vector<T> x) {
#if defined(TILECONV_AVX512)
  if constexpr (kIsSingle<T>) return _mm512_max_ps(splat(bound), x);
#elif defined(TILECONV_AVX2)
  if constexpr (kIsSingle<T>) return _mm256_max_ps(splat(bound), x);
#endif
  return bound > x ? bound : x;
}

template <class T>
TILECONV_INLINE Vector<T> at_most(T bound, Vector<T> x) {
#if defined(TILECONV_AVX512)
  if constexpr (kIsSingle<T>) return _mm512_min_ps(splat(bound), x);
#elif defined(TILECONV_AVX2)
  if constexpr (kIsSingle<T>) return _mm256_min_ps(splat(bound), x);
#endif
  return bound < x ? bound : x;
}

// The constant term comes first. Odd and even terms make two chains, each half as long as Horner's.
template <class T, int kCount>
TILECONV_INLINE Vector<T> polynomial(const T (&terms)[kCount], Vector<T> x) {
  const Vector<T> square = x * x;
  Vector<T> chains[2];
  TILECONV_UNROLL
  for (int i = kCount - 1; i >= 0; --i) {
    chains[i % 2] = i + 2 >= kCount ? splat(terms[i]) : fma(chains[i % 2], square, splat(terms[i]));
  }
  return fma(chains[1], x, chains[0]);
}

template <class T>
struct Approximations;

template <>
struct Approximations<float> {
  using Bits = Vector<std::uint32_t>;
  static constexpr int kMantissaBits = 23, kExponentBias = 127;
  static constexpr float kLn2High = 0x1.62e4p-1F, kLn2Low = 1.42860677e-6F;
  // e^r where |r| < ln(2) / 2, to a relative 1e-7.
  static constexpr float kExp[] = {
      1, 0.999999707F, 0.499991494F, 0.166676362F, 0.0418979524F, 0.00829032413F};
  // Phi(-a) * e^(a^2 / 2) in terms of a / (a + 4), to 4e-9 of Phi.
  static constexpr float kTail[] = {0.5F,         -1.59576838F, 2.40418790F,   -2.10570877F,
                                    0.864479428F, 0.140249225F, -0.298342903F, 0.0908420864F};
};

template <>
struct Approximations<double> {
  using Bits = Vector<std::uint64_t>;
  static constexpr int kMantissaBits = 52, kExponentBias = 1023;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 1.9082149292705877e-10;
  static constexpr double kExp[] = {1,
                                    1,
                                    0.5000000000000006,
                                    0.1666666666666667,
                                    0.04166666666657314,
                                    0.008333333333326141,
                                    0.0013888888932488599,
                                    0.00019841269874800493,
                                    2.4801504346997686e-05,
                                    2.7557255425746435e-06,
                                    2.7626357241447223e-07,
                                    2.510520637395701e-08};
  static constexpr double kTail[] = {0.5,
                                     -1.5957691216057195,
                                     2.4042308783923625,
                                     -2.106537770039778,
                                     0.8719249280298843,
                                     0.10515941419216254,
                                     -0.20908881344199293,
                                     -0.024372224648489607,
                                     0.05386527080299809,
                                     0.018733543027104286,
                                     -0.014038550297486756,
                                     -0.0013430607992531414,
                                     -0.021309076352105383,
                                     0.04249388900010788,
                                     -0.05298652240579403,
                                     0.055315666454766446,
                                     -0.03906127482901088,
                                     0.015284012444139839,
                                     -0.0025011893641414735};
};

// e^x = 2^n * e^r. The lowest n makes the bits of 0, and the highest those of infinity.
template <class T>
TILECONV_INLINE Vector<T> exponential(Vector<T> x) {
  using Facts = Approximations<T>;
  constexpr double kLn2 = 0.6931471805599453;
  x = at_most<T>((Facts::kExponentBias + 1) * kLn2, at_least<T>(-Facts::kExponentBias * kLn2, x));
  // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
  constexpr T kRounder = T{1.5} * (std::uint64_t{1} << Facts::kMantissaBits) + Facts::kExponentBias;
  const Vector<T> rounded = fma(x, splat<T>(1 / kLn2), splat(kRounder));
  const Vector<T> n = rounded - kRounder;
  const Vector<T> r = fma(n, splat(-Facts::kLn2Low), fma(n, splat(-Facts::kLn2High), x));
  const auto power = __builtin_bit_cast(typename Facts::Bits, rounded) << Facts::kMantissaBits;
  return polynomial(Facts::kExp, r) * __builtin_bit_cast(Vector<T>, power);
}

template <class T>
TILECONV_INLINE Vector<T> logistic(Vector<T> x) {
  return T{1} / (T{1} + exponential<T>(-x));
}

template <class T>
struct Gaussian {
  Vector<T> density, distribution;
};

template <class T>
TILECONV_INLINE Gaussian<T> gaussian(Vector<T> x) {
  constexpr T kFarOut = 40;  // The density is 0 from here on.
  constexpr T kPeak = 0.3989422804014327;
  const Vector<T> a = at_most(kFarOut, x < 0 ? -x : x);
  const Vector<T> bell = exponential<T>(x * x * T{-0.5});
  const Vector<T> tail = bell * polynomial(Approximations<T>::kTail, a / (a + 4));
  return {bell * kPeak, x < 0 ? tail : 1 - tail};
}

}  // namespace tileconv::cpu::TILECONV_TARGET
