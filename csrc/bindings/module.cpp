// The private Python module, tileconv._C.
#include <pybind11/pybind11.h>

#include "bindings/convolution.h"
#include "bindings/observation.h"
#include "bindings/operator_chain.h"
#include "bindings/samplers.h"
#include "core/activation.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The native part of tileconv. Private.";
  // The name of each activation of the fused operators, and its words.
  pybind11::dict activations;
  for (const tileconv::ActivationFacts& facts : tileconv::kActivationFacts) {
    if (*facts.words != '\0') activations[facts.name] = facts.words;
  }
  module.attr("ACTIVATIONS") = activations;
  tileconv::bind_operator_chain(module);
  tileconv::bind_convolution(module);
  tileconv::bind_observation(module);
  tileconv::bind_samplers(module);
}
