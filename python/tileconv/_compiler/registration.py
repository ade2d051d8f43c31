"""Makes "tileconv" a backend of torch.compile, as soon as someone else imports Dynamo.

The package's entry point does the same for a process that never imports tileconv itself, but a
checkout on PYTHONPATH has no entry points.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tileconv import _torch_internals as internals
from tileconv._compiler.backend import tileconv_backend


def _register() -> None:
    # Dynamo refuses a second registration, and may be loading the entry point right now.
    if internals.BACKEND.check() and "tileconv" not in internals.BACKEND.known:
        internals.BACKEND.register(tileconv_backend, name="tileconv")


class _AfterRegistry:
    """An import hook that waits for Dynamo's registry, and leaves once that has loaded."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != internals.BACKEND_REGISTRY or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register()

        spec.loader.exec_module = execute_and_register
        return spec


if internals.BACKEND_REGISTRY in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _AfterRegistry())
