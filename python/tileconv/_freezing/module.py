"""`freeze`, and the module that it returns."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from tileconv._compiler.capture import has_lazy_layers
from tileconv._compiler.model import check_model
from tileconv._convolution.algorithm import checked
from tileconv._freezing.lookup import Graphs
from tileconv._freezing.source import Source, private_copy

Self = TypeVar("Self", bound="Frozen")


class Frozen(Module):
    """Pickles name this class and its two arguments.

    The model is no submodule, so that a trace or an export holds the folded weights alone.
    """

    def __init__(self, model: Module, algorithm: str) -> None:
        super().__init__()
        self.training = False
        graphs = self.graphs = Graphs(Source(model, algorithm))

        @functools.wraps(model.forward, updated=())  # torch.export reads the signature.
        def forward(*inputs: Any, **keywords: Any) -> Any:
            return graphs.run((inputs, keywords))

        vars(self)["forward"] = torch.compiler.disable(forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.graphs.source.model, self.graphs.source.algorithm)

    def extra_repr(self) -> str:
        return self.graphs.source.name

    def train(self: Self, mode: bool = True) -> Self:
        """It stays in eval mode, also as the backbone of a model that is trained."""
        return self

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `double` and the like."""
        model = self.graphs.source.model

        def forms() -> list[Any]:
            return [(t.dtype, t.device) for t in (*model.parameters(), *model.buffers())]

        before = forms()
        model._apply(fn)
        if forms() != before:
            self.graphs.forget()
        return self


def _thawed_copy(model: Module) -> Module:
    frozen = [module for module in model.modules() if isinstance(module, Frozen)]
    return private_copy(model, {id(m): _thawed_copy(m.graphs.source.model) for m in frozen})


def freeze(model: Module, *example_inputs: Any, algorithm: str = "auto") -> Module:
    """Returns a new module that computes what `model` does in eval mode, for inference.

    Norms are folded into the weights, which are packed once. `model` stays as it is, and later
    changes to it don't reach the result. That takes other sizes than the example's too, and can be
    saved with torch.jit.trace or torch.export.
    """
    check_model(model)
    checked(algorithm)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must not be scripted, but got a scripted {model.original_name}")
    if has_lazy_layers(model):
        raise ValueError("model has lazy layers without weights: call it once first")
    frozen = Frozen(_thawed_copy(model), algorithm)
    frozen.graphs.source.note_original(model)
    try:
        if example_inputs:
            with torch.no_grad():
                frozen.graphs.look_up((example_inputs, {}))
    except TypeError as error:
        if len(example_inputs) > 1 or not isinstance(example_inputs[0], tuple):
            raise
        raise TypeError(
            "the model refused a tuple as its input. If that holds several inputs, pass them one "
            "by one: freeze(model, *inputs)"
        ) from error
    return frozen
