"""Times a model on stock PyTorch and on our kernels, layer by layer and as a whole."""

import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tileconv import _C
from tileconv import _torch_internals as internals
from tileconv._compiler.model import compile, compiled_forward
from tileconv._conversion.modules import convert_layers, named_modules, revert
from tileconv._conversion.process import Scope
from tileconv._diagnostics.explain import PASSES
from tileconv._torch_internals import Convolution

# Each row takes turns between its sides until it has spent this long, within these counts.
_SECONDS_A_ROW = 0.2
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # Positional, and by keyword.


@dataclass(frozen=True)
class Row:
    name: str
    stock_seconds: float
    our_seconds: float
    algorithm: str
    difference: float
    count: int = 1  # The equal layers that the row stands for. Its times are those of one.


@dataclass(frozen=True, repr=False)
class Comparison:
    layers: list[Row]
    step: Row
    compiled_step: Row | None = None  # None on a torch that `compile` can't use.

    def __str__(self) -> str:
        cells = [["layer and input", "algorithm", "stock ms", "our ms", "speed-up", "difference"]]
        cells += [
            [
                row.name + (f" and {row.count - 1} like it" if row.count > 1 else ""),
                row.algorithm,
                f"{row.stock_seconds * 1e3:.3f}",
                f"{row.our_seconds * 1e3:.3f}",
                f"{row.stock_seconds / row.our_seconds:.2f}x",
                f"{row.difference:.1e}",
            ]
            for row in filter(None, [*self.layers, self.step, self.compiled_step])
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        formats = [f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True)]
        return "\n".join("  ".join(formats).format(*line) for line in cells)


def _copy_of(model: Module) -> Module:
    # deepcopy refuses the computed weights that pruning and the older weight_norm leave behind.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach() for tensor in computed})


def _fresh(inputs: _Inputs) -> _Inputs:
    """Copies that a model may write to, cut off from the graph behind the originals."""
    return internals.map_tensors(
        lambda t: t.detach().requires_grad_(t.requires_grad).clone(), inputs
    )


def _random_state_restorer() -> Callable[[], None]:
    cpu, python, numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)
        random.setstate(python)
        np.random.set_state(numpy)

    return restore


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(nest) if isinstance(leaf, Tensor)]


def _step(module: Module, inputs: _Inputs) -> tuple[float, list[Tensor], Sequence[Tensor]]:
    """The seconds, outputs and gradients of a forward pass and, if it has one, a backward pass."""
    arguments, keywords = inputs = _fresh(inputs)
    leaves = _tensors_in(inputs)
    start = _now()
    result = module(*arguments, **keywords)
    seconds, outputs = _now() - start, _tensors_in(result)
    if not outputs:
        raise TypeError(
            "model must return tensors, alone or in tuples, lists or dicts, "
            f"but returned {type(result).__name__}"
        )
    roots = [output for output in outputs if output.requires_grad]
    leaves = [leaf for leaf in [*leaves, *module.parameters()] if leaf.requires_grad]
    if not roots or not leaves:
        return seconds, outputs, []
    upstream = [torch.randn_like(root) for root in roots]
    start = _now()
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
    return seconds + _now() - start, outputs, _tensors_in(gradients)


def _difference(stock: Sequence[Tensor], ours: Sequence[Tensor]) -> float:
    """The largest gap, over the largest value. A single gradient may be all rounding noise."""
    pairs = [
        (theirs.detach().to_dense(), mine.detach().to_dense())
        for theirs, mine in zip(stock, ours, strict=True)
        if theirs.numel() and (theirs.is_floating_point() or theirs.is_complex())
    ]
    gap = np.max([0, *((theirs - mine).abs().max().item() for theirs, mine in pairs)])
    scale = np.max([0, *(theirs.abs().max().item() for theirs, _ in pairs)])
    return float(gap / scale if scale else gap)


def _measure(
    stock: Module, ours: dict[str, Module], inputs: _Inputs, rewind: Callable[[], None]
) -> list[Row]:
    """A row for each of `ours`, by its name."""

    def step(module: Module) -> tuple[float, list[Tensor], Sequence[Tensor]]:
        rewind()  # So that all sides drop out the same units, and get the same upstream gradient.
        return _step(module, inputs)

    expected = step(stock)[1:]  # These steps also warm the sides up.
    differences = [
        float(np.max(list(map(_difference, expected, step(module)[1:]))))
        for module in ours.values()
    ]
    del expected
    rounds: list[list[float]] = []
    while len(rounds) < (_MOST_ROUNDS if np.sum(rounds) < _SECONDS_A_ROW else _FEWEST_ROUNDS):
        rounds.append([step(module)[0] for module in (stock, *ours.values())])
    stock_seconds, *our_seconds = map(statistics.median, zip(*rounds, strict=True))
    return [
        Row(name, stock_seconds, seconds, "", difference)
        for name, seconds, difference in zip(ours, our_seconds, differences, strict=True)
    ]


def _likeness(layer: Module, inputs: _Inputs) -> tuple[type, str]:
    """Equal for calls that do the same work. A layer with hooks is like no other."""

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            strides = value.stride() if value.layout == torch.strided else value.layout
            return value.shape, strides, value.dtype, value.device, value.requires_grad
        return value

    # The layer's attributes hold its settings, its parameters and its hooks, each under a number.
    return type(layer), repr(internals.COMPARE.tree_map(outline, (vars(layer), inputs)))


@dataclass
class _Group:
    """Equal calls of convolutions. The first is timed."""

    inputs: _Inputs
    names: list[str]


def _group_calls(model: Module, inputs: _Inputs, algorithms: dict[str, Any]) -> list[_Group]:
    layers = {
        name: layer for name, layer in model.named_modules() if isinstance(layer, Convolution)
    }
    calls: dict[tuple[str, torch.Size], _Inputs] = {}

    def record(name: str, module: Module, arguments: Any, keywords: Any) -> None:
        shape = _tensors_in((arguments, keywords))[0].shape
        calls.setdefault((name, shape), _fresh((arguments, keywords)))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = functools.partial(record, name)
            hooks.enter_context(
                layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
            )
        arguments, keywords = _fresh(inputs)
        model(*arguments, **keywords)
    groups: dict[Hashable, _Group] = {}
    for (name, _), given in calls.items():
        likeness = _likeness(layers[name], given), algorithms.get(name)
        groups.setdefault(likeness, _Group(given, [])).names.append(name)
    return list(groups.values())


def _algorithm_of(layer: Module, inputs: _Inputs) -> str:
    """The kernel families that the planner picks for the layer's passes."""
    families: list[str] = []

    class Planning(internals.COMPARE.dispatch_mode):  # type: ignore[name-defined]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            if func is torch.ops.tileconv.convolution.default:
                plans = [_C.plan(name, *args[:2], *args[3:]) for name in PASSES]
                families.extend("torch" if isinstance(p, str) else p.family for p in plans)
            return func(*args, **(kwargs or {}))

    with Planning():
        _step(_copy_of(layer), inputs)
    return "+".join(dict.fromkeys(families)) or "left alone"


def _measure_group(group: _Group, stock: Module, ours: Module, rewind: Callable[[], None]) -> Row:
    name, shape = group.names[0], "x".join(map(str, _tensors_in(group.inputs)[0].shape))
    layer = ours.get_submodule(name)
    algorithm = _algorithm_of(layer, group.inputs)
    sides = {f"{name} {shape}".strip(): layer}
    [row] = _measure(stock.get_submodule(name), sides, group.inputs, rewind)
    return replace(row, algorithm=algorithm, count=len(group.names))


def compare(model: Module, *inputs: Any, **keywords: Any) -> Comparison:
    """Prints the time of a step on stock PyTorch and on tileconv: by convolution, and in all.

    A step is `model(*inputs, **keywords)` and, unless gradients are off, a backward pass. The whole
    step is timed after `convert` and after `compile`. Equal layers with equal inputs share a row.
    The difference is the largest one in the outputs or the gradients, as a share of their largest
    value. It works on copies, so the model, whatever was done to it, and the random state stay as
    they were. `enable` is suspended meanwhile.

    The result holds the same figures: `step`, `compiled_step` and each of `layers` have `name`,
    `stock_seconds`, `our_seconds`, `algorithm`, `difference` and `count`.
    """
    internals.COMPARE.require()
    chosen = {name: vars(module).get("algorithm") for name, module in named_modules(model)}
    given = inputs, keywords
    rewind = _random_state_restorer()
    with ExitStack() as on_leaving:
        on_leaving.callback(rewind)
        on_leaving.enter_context(Scope(None))  # Under `enable`, all sides would be ours.
        stock = revert(_copy_of(model))
        groups = _group_calls(_copy_of(stock), given, chosen)
        ours = convert_layers(_copy_of(stock))
        for name, module in named_modules(ours):
            if chosen[name] is not None:
                vars(module)["algorithm"] = chosen[name]
        wholes, earlier = {"whole step": ours}, compiled_forward(model)
        if internals.COMPILE.check():
            algorithm = earlier.algorithm if earlier else "auto"
            wholes["whole step, compiled"] = compile(_copy_of(ours), algorithm)
        steps = _measure(stock, wholes, given, rewind)
        layers = [_measure_group(group, stock, ours, rewind) for group in groups]
    comparison = Comparison(layers, *steps)
    print(comparison)
    return comparison
