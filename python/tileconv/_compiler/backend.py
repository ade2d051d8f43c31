"""What Dynamo calls with each graph that it has captured."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from tileconv._compiler.rewrite import rewritten
from tileconv._convolution.algorithm import checked


class _Counter(threading.local):
    count = 0


graphs_on_this_thread = _Counter()


@dataclass(frozen=True)
class Backend:
    """Dynamo reuses a graph for any backend that equals the one that made it."""

    algorithm: str

    def __call__(self, module: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        graphs_on_this_thread.count += 1
        return rewritten(module, self.algorithm)


def tileconv_backend(
    module: fx.GraphModule,
    example_inputs: object,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """torch.compile(model, backend="tileconv", options={"algorithm": "direct"})"""
    others = dict(options or {})
    algorithm = checked(others.pop("algorithm", "auto"))
    if mode is not None:
        raise ValueError(f"the backend 'tileconv' has no modes, but got mode={mode!r}")
    if others:
        raise ValueError(
            f"the backend 'tileconv' has only the option 'algorithm', but got {others}"
        )
    return Backend(algorithm)(module, example_inputs)
