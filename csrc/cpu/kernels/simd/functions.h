// Elementary functions of vectors. Every lane takes the same steps, and NaN gives NaN.
#pragma once

#include <cstdint>

#include "cpu/kernels/simd/inlining.h"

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

// The constant term comes first.
template <class T, int kCount>
TILECONV_INLINE Vector<T> polynomial(const T (&terms)[kCount], Vector<T> x) {
  Vector<T> sum = splat(terms[kCount - 1]);
  TILECONV_UNROLL
  for (int i = kCount - 2; i >= 0; --i) sum = fma(sum, x, splat(terms[i]));
  return sum;
}

template <class T>
struct Approximations;

template <>
struct Approximations<float> {
  using Bits = Vector<std::uint32_t>;
  static constexpr int kMantissaBits = 23, kExponentBias = 127;
  // 2^r where |r| <= 1/2, to a relative 1e-7.
  static constexpr float kPower[] = {
      1, 0.693146978F, 0.24022242F, 0.0555073375F, 0.00967151587F, 0.00132647365F};
  // Phi(-a) * e^(a^2 / 2) in terms of a / (a + 4), to 4e-9 of Phi.
  static constexpr float kTail[] = {0.5F,         -1.59576838F, 2.40418790F,   -2.10570877F,
                                    0.864479428F, 0.140249225F, -0.298342903F, 0.0908420864F};
};

template <>
struct Approximations<double> {
  using Bits = Vector<std::uint64_t>;
  static constexpr int kMantissaBits = 52, kExponentBias = 1023;
  // clang-format off
  static constexpr double kPower[] = {
      1, 0.6931471805599453, 0.24022650695910097, 0.0555041086648216, 0.009618129107606888,
      0.0013333558146416936, 0.0001540353044173605, 1.525273382983612e-05, 1.321544258792169e-06,
      1.0178062445845774e-07, 7.072585949269223e-09, 4.4549605981865186e-10};
  static constexpr double kTail[] = {
      0.5, -1.5957691216057195, 2.4042308783923625, -2.106537770039778, 0.8719249280298843,
      0.10515941419216254, -0.20908881344199293, -0.024372224648489607, 0.05386527080299809,
      0.018733543027104286, -0.014038550297486756, -0.0013430607992531414, -0.021309076352105383,
      0.04249388900010788, -0.05298652240579403, 0.055315666454766446, -0.03906127482901088,
      0.015284012444139839, -0.0025011893641414735};
  // clang-format on
};

template <class T>
TILECONV_INLINE Vector<T> magnitude(Vector<T> x) {
  using Bits = typename Approximations<T>::Bits;
  return __builtin_bit_cast(Vector<T>, __builtin_bit_cast(Bits, x) & (~Bits{} >> 1));
}

// 2^r * 2^n, where n is whole.
template <class T>
struct Exponential {
  Vector<T> fraction, power;
};

// Of -rate * x. The lowest n makes the bits of 0, and the highest those of infinity. Far out, the
// relative error grows to about what rounding x itself would cause.
template <class T>
TILECONV_INLINE Exponential<T> decay(Vector<T> x, double rate) {
  using Facts = Approximations<T>;
  const double halvings = rate * 1.4426950408889634;
  x = at_most(static_cast<T>(Facts::kExponentBias / halvings),
              at_least(static_cast<T>(-(Facts::kExponentBias + 1) / halvings), x));
  // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
  constexpr T kRounder = T{1.5} * (std::uint64_t{1} << Facts::kMantissaBits) + Facts::kExponentBias;
  const Vector<T> factor = splat(static_cast<T>(-halvings)),
                  rounded = fma(x, factor, splat(kRounder));
  const auto power = __builtin_bit_cast(typename Facts::Bits, rounded) << Facts::kMantissaBits;
  return {polynomial(Facts::kPower, fma(x, factor, kRounder - rounded)),
          __builtin_bit_cast(Vector<T>, power)};
}

// 1 + e^-x
template <class T>
TILECONV_INLINE Vector<T> inverse_logistic(Vector<T> x) {
  const Exponential<T> odds = decay<T>(x, 1);
  return fma(odds.fraction, odds.power, splat<T>(1));
}

template <class T>
TILECONV_INLINE Vector<T> logistic(Vector<T> x) {
  return 1 / inverse_logistic<T>(x);
}

template <class T>
struct Gaussian {
  Vector<T> density, distribution;
};

template <class T>
TILECONV_INLINE Gaussian<T> gaussian(Vector<T> x) {
  constexpr T kFarOut = 40;  // The density is 0 from here on.
  constexpr T kPeak = 0.3989422804014327;
  const Vector<T> a = at_most(kFarOut, magnitude<T>(x));
  const Exponential<T> parts = decay<T>(x * x, 0.5);
  const Vector<T> bell = parts.fraction * parts.power;
  const Vector<T> tail = bell * polynomial(Approximations<T>::kTail, a / (a + 4));
  return {bell * kPeak, x < 0 ? tail : 1 - tail};
}

}  // namespace tileconv::cpu::TILECONV_TARGET
