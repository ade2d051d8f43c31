"""`compile` gives one module a `forward` attribute of its own, and `revert` takes it away."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import fx
from torch.nn import Module

from tileconv import _torch_internals as internals
from tileconv._compiler.backend import Backend
from tileconv._compiler.capture import Capture
from tileconv._convolution.algorithm import checked

Model = TypeVar("Model", bound=Module)


class CompiledForward:
    """Pickles name this class, its three arguments, and the methods in `attributes`."""

    def __init__(
        self, model: Module, algorithm: str, replaced: Callable[..., Any] | None = None
    ) -> None:
        self.model = model  # It may still be empty, while a pickle loads.
        self.algorithm = algorithm
        self.replaced = replaced  # A `forward` that the instance had before.
        self._capture = Capture(Backend(algorithm))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self.model, self.algorithm, self.replaced)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Libraries read the signature of `forward`, and `inspect` follows this name."""
        if self.replaced is not None:
            return self.replaced
        return type(self.model).forward.__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        """Some tools take `forward` for a function. For torch.export, these names are enough."""
        if name in ("__code__", "__name__", "__qualname__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(
            f"a compiled model's forward has no {name}: call tileconv.revert(model) first"
        )

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.replaced is not None:
                return self.replaced(*inputs, **keywords)
            # torch 2.11 can't follow the `__get__` of `__wrapped__`.
            return type(self.model).forward(self.model, *inputs, **keywords)
        if internals.is_traced_by_another_tool():
            return self.__wrapped__(*inputs, **keywords)
        return self._capture.run(self.model, self.__wrapped__, inputs, keywords)

    def replicate(self) -> Module:
        """DataParallel copies the attributes, and its replicas would all call the first model."""
        replica = getattr(type(self.model), internals.REPLICATE)(self.model)
        forward = vars(replica)["forward"] = CompiledForward(replica, self.algorithm, self.replaced)
        forward._capture.refuse("a replica of DataParallel lasts for one call")
        return replica

    def attributes(self) -> dict[str, Any]:
        """All that the model holds because it is compiled."""
        attributes = {"forward": self, internals.REPLICATE: self.replicate}
        if isinstance(self.model, fx.GraphModule):  # It copies and pickles itself in its own way.
            attributes |= {"__deepcopy__": self.copy_graph, "__reduce_ex__": self.reduce_graph}
        return attributes

    def copy_graph(self, memo: dict[int, Any]) -> Module:
        with self._reverted():
            return compile(copy.deepcopy(self.model, memo), self.algorithm)

    def reduce_graph(self, protocol: int) -> tuple[Any, ...]:
        with self._reverted():
            return *self.model.__reduce_ex__(protocol)[:2], self.attributes()

    @contextmanager
    def _reverted(self) -> Iterator[None]:
        uncompile(self.model)
        try:
            yield
        finally:
            vars(self.model).update(self.attributes())


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def compile(model: Model, algorithm: str = "auto") -> Model:
    """Makes `model` run on our fused operators. Works in place, and returns it.

    The first call captures the model, which takes some seconds. Parameters, hooks, the keys of the
    state dict and the classes of the layers stay the same. `report` says what became ours, and
    `revert` undoes it.
    """
    check_model(model)
    checked(algorithm)
    if isinstance(model, torch.jit.ScriptModule):
        warnings.warn(
            "tileconv.compile left this model alone: it is scripted. On CPU, tileconv.enable() "
            "runs its convolutions on tileconv's kernels.",
            stacklevel=2,
        )
        return model
    uncompile(model)
    vars(model).update(CompiledForward(model, algorithm, vars(model).get("forward")).attributes())
    return model


def compiled_forward(module: Module) -> CompiledForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, CompiledForward) else None


def uncompile(module: Module) -> None:
    if forward := compiled_forward(module):
        for name in forward.attributes():
            vars(module).pop(name, None)
        if forward.replaced is not None:
            vars(module)["forward"] = forward.replaced
