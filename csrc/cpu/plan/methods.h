// Every way in which a pass can run. A new family adds its rows to methods.cpp, and nothing else
// in this folder changes.
#pragma once

#include <span>

#include "cpu/driver/driver.h"

namespace tileconv::cpu {

// What a method computes: a forward pass or an input gradient, a weight gradient, or both
// gradients.
enum class Primitive : std::uint8_t { correlate, reduce, sweep };

struct Method {
  const char* name;
  Family family;
  Primitive primitive;
  VectorAxis vectors;
  const Implementation& implementation;
  // Its rounding noise reaches results outside a term's window, which algorithm="direct" forbids.
  bool leaks = false;
  // It may carry a NaN or an infinity there, and then refuses its result.
  bool spreads_non_finite = false;
};

std::span<const Method> methods();

}  // namespace tileconv::cpu
