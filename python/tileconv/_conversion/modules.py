"""Moves a model's convolutions to our kernels and back, by changing each module's class.

The module object stays, and with it every parameter, hook and reference that others hold.
"""

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from tileconv import nn
from tileconv._compiler.model import check_model, uncompile
from tileconv._conversion.graphs import revert_graph, set_graph_algorithm
from tileconv._convolution.algorithm import checked
from tileconv._torch_internals import MODULES, Convolution

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}
_STOCK = {ours: stock for stock, ours in _OURS.items()}  # Grows with each converted subclass.


def _stock_base(cls: type) -> type | None:
    return next((stock for stock in _OURS if issubclass(cls, stock)), None)


def _new_converted(original: type) -> object:
    """Pickles of converted subclasses name this function, since their class has no home."""
    return object.__new__(_converted(original))


@functools.cache
def _converted(original: type) -> type:
    """The class for converted instances. Ours comes after a subclass's own, and before torch's."""
    if original in _OURS:
        return _OURS[original]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (original,), self.__getstate__()

    members: dict[str, Any] = {"__module__": original.__module__, "__reduce_ex__": reduce}
    if becomes := getattr(original, "cls_to_become", None):  # A lazy module, on its first call.
        members["cls_to_become"] = _converted(becomes)
    cls = type(original.__name__, (original, _OURS[_stock_base(original)]), members)
    _STOCK[cls] = original
    return cls


def _change_class(module: torch.nn.Module, change: Callable[[type], type]) -> None:
    cls = change(parametrize.type_before_parametrizations(module))
    if parametrize.is_parametrized(module):
        # Parametrizations are properties of a class on top, which a deep copy shares: make another.
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _names_used(cls: type, stock: type) -> set[str]:
    """The attributes that the methods of a subclass mention."""
    members = [m for base in cls.__mro__ if base not in stock.__mro__ for m in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}


def why_left_alone(module: torch.nn.Module) -> str | None:
    """Why `convert` can't speed up this convolution. None if it can, or if it is no convolution."""
    if isinstance(module, torch.jit.ScriptModule):
        stock_names = {stock.__name__ for stock in _OURS}
        if module.original_name in stock_names and not hasattr(module, "algorithm"):
            return "it is scripted; convert first, then script"
    if not isinstance(module, Convolution) or isinstance(module, nn._Tiled):
        return None
    cls = parametrize.type_before_parametrizations(module)
    stock: Any = _stock_base(cls)
    if stock is None:
        return "it is none of torch.nn's six convolutions"
    if hasattr(module, "algorithm"):
        return "it has an attribute `algorithm` of its own"
    used = _names_used(cls, stock)
    if cls.forward is not stock.forward and not used & {"forward", "_conv_forward"}:  # type: ignore[attr-defined]
        return "its own forward calls neither super().forward nor _conv_forward"
    if cls._conv_forward is not stock._conv_forward and "_conv_forward" not in used:  # type: ignore[attr-defined]
        return "its own _conv_forward does not call torch's"
    if module.transposed and "forward" in vars(module):
        return "its forward was replaced on the instance"
    return None


def _why_not_reverted(module: nn._Tiled) -> str | None:
    if parametrize.type_before_parametrizations(module) not in _STOCK:
        return "its class derives from tileconv's"
    if module.padding == "same" and max(module.stride) > 1:
        return "torch has no padding='same' with a stride"
    return None


def named_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    check_model(model)
    return [(name or "(the model)", module) for name, module in model.named_modules()]


def _class_name(module: torch.nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return module.original_name
    return parametrize.type_before_parametrizations(module).__name__


class _LeftAlone:
    """Gathers layers by class and reason, since a large model has scores of one kind."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, name: str, kind: str, reason: str) -> None:
        self._names[kind, reason].append(name)

    def warn(self, action: str, *remedy: str, stacklevel: int) -> None:
        lines = [
            f"  {len(names)} {kind} ({names[0]}{', ...' if names[1:] else ''}): {reason}"
            for (kind, reason), names in self._names.items()
        ]
        if lines:
            heading = f"tileconv.{action} left these layers alone:"
            warnings.warn("\n".join([heading, *lines, *remedy]), stacklevel=stacklevel + 1)


def convert(model: Model, algorithm: str = "auto") -> Model:
    """Makes every convolution module in `model` use our kernels. Works in place, and returns it.

    Parameters, hooks and the keys of the state dict stay the same, so optimizers and checkpoints
    keep working. A warning counts the layers that were left alone, by class and with the reason.
    """
    checked(algorithm)
    for _, module in named_modules(model):
        set_graph_algorithm(module, algorithm)
    return convert_layers(model, algorithm)


def convert_layers(model: Model, algorithm: str = "auto") -> Model:
    MODULES.require()
    left = _LeftAlone()
    for name, module in named_modules(model):
        if reason := why_left_alone(module):
            left.add(name, _class_name(module), reason)
        elif isinstance(module, Convolution):
            if not isinstance(module, nn._Tiled):
                _change_class(module, _converted)
            vars(module)["algorithm"] = algorithm
    remedy = "On CPU, tileconv.enable() runs these on tileconv's kernels as they are."
    left.warn("convert", remedy, stacklevel=3)
    return model


def _scripted_with_our_operator(module: torch.nn.Module) -> bool:
    runs = isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward")
    return runs and "tileconv::" in str(module.inlined_graph)


def revert(model: Model) -> Model:
    """Undoes `compile` and `convert`, and turns tileconv.nn modules into torch's.

    Works in place, and returns the model. It also rewrites torch.fx graphs, traced or exported.
    A warning counts what stays ours.
    """
    left = _LeftAlone()
    scripted: set[torch.nn.Module] = set()
    for name, module in named_modules(model):
        uncompile(module)
        for node in revert_graph(module):
            left.add(f"{node} in {name}", "graph node", "revert first, then trace")
        if module not in scripted and _scripted_with_our_operator(module):
            scripted.update(module.modules())
            left.add(name, _class_name(module), "it is scripted; revert first, then script")
        if not isinstance(module, nn._Tiled):
            continue
        if reason := _why_not_reverted(module):
            left.add(name, _class_name(module), reason)
        else:
            _change_class(module, _STOCK.__getitem__)
            del module.algorithm
    left.warn("revert", stacklevel=2)
    return model
