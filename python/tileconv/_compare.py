"""Times a model on stock PyTorch and on our kernels, layer by layer and as a whole."""

import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tileconv import _C
from tileconv._convert import convert_layers, named_modules, revert
from tileconv._enable import Scope
from tileconv._explain import PASSES

# Each row takes turns between the two sides until it has spent this long, within these counts.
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


@dataclass(frozen=True, repr=False)
class Comparison:
    layers: list[Row]
    step: Row

    def __str__(self) -> str:
        cells = [["layer and input", "algorithm", "stock ms", "our ms", "speed-up", "difference"]]
        cells += [
            [
                row.name,
                row.algorithm,
                f"{row.stock_seconds * 1e3:.3f}",
                f"{row.our_seconds * 1e3:.3f}",
                f"{row.stock_seconds / row.our_seconds:.2f}x",
                f"{row.difference:.1e}",
            ]
            for row in [*self.layers, self.step]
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
    return tree_map_only(
        Tensor, lambda t: t.detach().requires_grad_(t.requires_grad).clone(), inputs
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
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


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
    name: str, algorithm: str, sides: list[Module], inputs: _Inputs, rewind: Callable[[], None]
) -> Row:
    def step(module: Module) -> tuple[float, list[Tensor], Sequence[Tensor]]:
        rewind()  # So that both sides drop out the same units, and get the same upstream gradient.
        return _step(module, inputs)

    stock, ours = (step(module)[1:] for module in sides)  # This also warms both up.
    difference = float(np.max(list(map(_difference, stock, ours))))
    del stock, ours
    rounds: list[list[float]] = []
    while len(rounds) < (_MOST_ROUNDS if np.sum(rounds) < _SECONDS_A_ROW else _FEWEST_ROUNDS):
        rounds.append([step(module)[0] for module in sides])
    stock_seconds, our_seconds = map(statistics.median, zip(*rounds, strict=True))
    return Row(name, stock_seconds, our_seconds, algorithm, difference)


def _convolution_inputs(model: Module, inputs: _Inputs) -> dict[tuple[str, str], _Inputs]:
    """What each convolution is called with: once for each of its names and input shapes."""
    calls: dict[tuple[str, str], _Inputs] = {}

    def record(name: str, module: Module, arguments: Any, keywords: Any) -> None:
        shape = "x".join(map(str, _tensors_in((arguments, keywords))[0].shape))
        calls.setdefault((name, shape), _fresh((arguments, keywords)))

    for name, module in model.named_modules():
        if isinstance(module, _ConvNd):
            hook = functools.partial(record, name)
            module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
    arguments, keywords = _fresh(inputs)
    model(*arguments, **keywords)
    return calls


class _Families(TorchDispatchMode):
    """Collects the kernel families that the planner picks for the calls inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.tileconv.convolution.default:
            plans = [_C.plan(name, *args[:2], *args[3:]) for name in PASSES]
            self.names += ["torch" if isinstance(plan, str) else plan.family for plan in plans]
        return func(*args, **(kwargs or {}))


def _algorithm_of(layer: Module, inputs: _Inputs) -> str:
    with _Families() as families:
        _step(_copy_of(layer), inputs)
    return "+".join(dict.fromkeys(families.names)) or "left alone"


def compare(model: Module, *inputs: Any) -> Comparison:
    """Prints the time of a step on stock PyTorch and on tileconv: by convolution, and in all.

    A step is `model(*inputs)` and, unless gradients are off, a backward pass. The difference is the
    largest one in the outputs or the gradients, as a share of their largest value. It works on
    copies, so the model, converted or not, and the random state stay as they were. `enable` is
    suspended meanwhile.

    The result holds the same figures: `step` and each of `layers` have `name`, `stock_seconds`,
    `our_seconds`, `algorithm` and `difference`.
    """
    chosen = {name: vars(module).get("algorithm") for name, module in named_modules(model)}
    rewind = _random_state_restorer()
    with ExitStack() as on_leaving:
        on_leaving.callback(rewind)
        on_leaving.enter_context(Scope(None))  # Under `enable`, both sides would be ours.
        calls = _convolution_inputs(revert(_copy_of(model)), (inputs, {}))
        stock, ours = revert(_copy_of(model)), convert_layers(_copy_of(model))
        for name, module in named_modules(ours):
            if chosen[name] is not None:
                vars(module)["algorithm"] = chosen[name]
        step = _measure("whole step", "", [stock, ours], (inputs, {}), rewind)
        layers = []
        for (name, shape), given in calls.items():
            sides = [stock.get_submodule(name), ours.get_submodule(name)]
            algorithm = _algorithm_of(sides[1], given)
            layers.append(_measure(f"{name} {shape}".strip(), algorithm, sides, given, rewind))
    comparison = Comparison(layers, step)
    print(comparison)
    return comparison
