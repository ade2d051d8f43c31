"""Pickles name a function or a class by its module. Those of version 0.1.0 use these names."""

import importlib
import sys

MODULES = {
    "_algorithm": "_convolution.algorithm",
    "_arguments": "_convolution.arguments",
    "_compare": "_diagnostics.compare",
    "_convert": "_conversion.modules",
    "_convolve": "_convolution.call",
    "_explain": "_diagnostics.explain",
    "_function": "_convolution.transforms",
    "_functional": "_convolution.functions",
}

for _stored, _present in MODULES.items():
    _module = sys.modules[f"tileconv.{_stored}"] = importlib.import_module(f"tileconv.{_present}")
    setattr(sys.modules["tileconv"], _stored, _module)
