// The activations that the fused operators apply.
#pragma once

#include <cstdint>

namespace tileconv {

enum class ActivationKind : std::uint8_t {
  none,
  relu,
  relu6,
  leaky_relu,
  silu,
  gelu,
  gelu_tanh,
  hardswish,
  sigmoid,
  hardsigmoid,
};
inline constexpr int kActivationKinds = static_cast<int>(ActivationKind::hardsigmoid) + 1;

struct Activation {
  ActivationKind kind = ActivationKind::none;
  double slope = 0;  // Of leaky_relu.
};

}  // namespace tileconv
