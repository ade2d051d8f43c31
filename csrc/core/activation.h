// The activations that the fused operators apply.
#pragma once

#include <cstdint>

namespace tileconv {

// In the order of kActivationFacts.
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

// All that anyone needs to know of a kind, but for its value and derivative. Those are in
// cpu/kernels/simd/activations.h.
struct ActivationFacts {
  const char* name;   // In our operators' arguments, and so in saved models.
  const char* words;  // In a report.
  // Computing its derivative a second time takes longer than writing the gated gradient.
  bool is_slow = false;
  // torch's operator has the same name, unless this gives another. That may take a string too.
  const char* torch_name = nullptr;
  const char* torch_mode = nullptr;
};

inline constexpr ActivationFacts kActivationFacts[] = {
    {"none", ""},
    {"relu", "ReLU"},
    {"relu6", "ReLU6"},
    {"leaky_relu", "LeakyReLU"},
    {"silu", "SiLU", true},
    {"gelu", "GELU", true},
    {"gelu_tanh", "GELU", true, "gelu", "tanh"},
    {"hardswish", "Hardswish"},
    {"sigmoid", "sigmoid", true},
    {"hardsigmoid", "hard sigmoid"},
};
inline constexpr int kActivationKinds = sizeof(kActivationFacts) / sizeof(ActivationFacts);

struct Activation {
  ActivationKind kind = ActivationKind::none;
  double slope = 0;  // The number that torch's operator takes after its input, if any.
};

}  // namespace tileconv
