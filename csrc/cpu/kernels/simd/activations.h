// The activations: `value` at z, and `gate`, which multiplies a gradient by the derivative there.
// Kinks, infinities and NaN are treated as torch treats them.
#pragma once

#include "core/activation.h"
#include "cpu/kernels/simd/functions.h"

namespace tileconv::cpu::TILECONV_TARGET {

template <class T, ActivationKind kKind, class V = Vector<T>>
struct Function;

template <class T, class V>
struct Function<T, ActivationKind::none, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) { return z; }
  TILECONV_INLINE static V gate(V grad, V /*z*/, T /*slope*/) { return grad; }
};

template <class T, class V>
struct Function<T, ActivationKind::relu, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) { return at_least<T>(0, z); }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) { return z <= 0 ? 0 : grad; }
  TILECONV_INLINE static V gate_by_result(V grad, V result) { return gate(grad, result, 0); }
};

template <class T, class V>
struct Function<T, ActivationKind::relu6, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) { return at_most<T>(6, at_least<T>(0, z)); }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) { return ((z > 0) & (z < 6)) ? grad : 0; }
};

template <class T, class V>
struct Function<T, ActivationKind::leaky_relu, V> {
  TILECONV_INLINE static V value(V z, T slope) { return gate(z, z, slope); }
  TILECONV_INLINE static V gate(V grad, V z, T slope) { return z > 0 ? grad : grad * slope; }
};

template <class T, class V>
struct Function<T, ActivationKind::silu, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) { return z / inverse_logistic<T>(z); }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) {
    const V s = logistic<T>(z);
    return grad * s * fma(z, 1 - s, splat<T>(1));
  }
};

template <class T, class V>
struct Function<T, ActivationKind::gelu, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) { return z * gaussian<T>(z).distribution; }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) {
    const Gaussian<T> at_z = gaussian<T>(z);
    return grad * fma(z, at_z.density, at_z.distribution);
  }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u.
template <class T, class V>
struct Function<T, ActivationKind::gelu_tanh, V> {
  static constexpr T kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;
  TILECONV_INLINE static V cubic(V z) { return z * fma(z * z, splat(kCubic), splat(kLinear)); }
  TILECONV_INLINE static V value(V z, T /*slope*/) { return z / inverse_logistic<T>(cubic(z)); }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) {
    const V s = logistic<T>(cubic(z));
    return grad * fma(z * s * (1 - s), fma(z * z, splat(3 * kCubic), splat(kLinear)), s);
  }
};

template <class T, class V>
struct Function<T, ActivationKind::sigmoid, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) { return logistic<T>(z); }
  TILECONV_INLINE static V gate_by_result(V grad, V result) { return grad * (1 - result) * result; }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) {
    return gate_by_result(grad, logistic<T>(z));
  }
};

template <class T, class V>
struct Function<T, ActivationKind::hardsigmoid, V> {
  TILECONV_INLINE static V value(V z, T /*slope*/) {
    return at_most<T>(6, at_least<T>(0, z + 3)) * (T{1} / 6);
  }
  // torch's sixth has single precision, in every type.
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) {
    return ((z > -3) & (z < 3)) ? grad * T{1.0F / 6} : 0;
  }
};

template <class T, class V>
struct Function<T, ActivationKind::hardswish, V> {
  TILECONV_INLINE static V value(V z, T slope) {
    return z * Function<T, ActivationKind::hardsigmoid>::value(z, slope);
  }
  TILECONV_INLINE static V gate(V grad, V z, T /*slope*/) {
    const V between = grad * fma(z, splat(T{1} / 3), splat<T>(0.5));
    return z <= -3 ? 0 : (z >= 3 ? grad : between);
  }
};

}  // namespace tileconv::cpu::TILECONV_TARGET
