"""What a node calls, and what eager code would compute there.

A node that calls one of our operators has only keyword arguments, with the names of the schema.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tileconv import _C
from tileconv import _torch_internals as internals
from tileconv._convolution.call import convolve

FLOAT_TYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # By the number of axes.
CONVOLUTION_NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
CONCATENATIONS = {"cat", "concat", "concatenate"}
# Those of core/activation.h that torch.nn.functional has under the same name, with their words.
ACTIVATIONS = {n: words for n, words in _C.ACTIVATIONS.items() if hasattr(torch.nn.functional, n)}

_operators = torch.ops.tileconv
ACTIVATE = _operators._activate.default
ADAPTIVE_AVG_POOL = _operators._adaptive_avg_pool.default
AVG_POOL = _operators._avg_pool.default
CONVOLUTION = _operators.convolution.default
FROZEN_CONVOLUTION = _operators._frozen_convolution.default
FROZEN_EXPANSION = _operators._frozen_expansion.default
FROZEN_LINEAR = _operators._frozen_linear.default
LAYER_NORM = _operators._layer_norm.default
LINEAR = _operators._linear.default
MAX_POOL = _operators._max_pool.default
MEAN = _operators._mean.default
NORM = _operators._norm.default
NORM_CONVOLUTION = _operators._norm_convolution.default
PADDED_CONVOLUTION = _operators._padded_convolution.default
SCALED_CONVOLUTION = _operators._scaled_convolution.default

FROZEN_CONVOLUTIONS = {FROZEN_CONVOLUTION, FROZEN_EXPANSION}
TRAINED_CONVOLUTIONS = {CONVOLUTION, NORM_CONVOLUTION, PADDED_CONVOLUTION, SCALED_CONVOLUTION}
CONVOLUTIONS = {*TRAINED_CONVOLUTIONS, convolve, *FROZEN_CONVOLUTIONS}
OURS = {
    *CONVOLUTIONS,
    FROZEN_LINEAR,
    ACTIVATE,
    ADAPTIVE_AVG_POOL,
    AVG_POOL,
    LAYER_NORM,
    LINEAR,
    MAX_POOL,
    MEAN,
    NORM,
}

# Keys of a node's `meta`.
MUST_STAY = "tileconv_must_stay"  # Why it must not become one of our operators.
OTHER_STRIDES = "tileconv_other_strides"  # Its result may not have the strides of its example.
SHOWS_GRADIENT = "tileconv_shows_gradient"  # A user's code may get its residual's gradient.
STAND_INS = "tileconv_stand_ins"  # The examples of removed nodes, which later examples refer to.
PARTS = "tileconv_parts"  # In words, the operations of the model that it stands for.
TAKEN_AS_IT_COMES = "tileconv_taken_as_it_comes"  # Its graph runs under `our_convolutions`.
WHY_LEFT = "tileconv_why_left"  # Why torch runs it, although we have an operator of its kind.

PLAIN_ARITHMETIC = "there is nothing to fuse it with"


def names(text: str) -> set[str]:
    return set(text.split())


def name_of(node: fx.Node) -> str:
    """The same for a function of torch, its method and its operator. Empty for all else."""
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return ""
    packet = getattr(target, "overloadpacket", target)
    name, home = getattr(packet, "__name__", ""), getattr(packet, "__module__", "")
    if home == "torch" or home in internals.FUNCTIONAL_MODULES:
        return name
    for namespace in torch.ops.aten, _operators:
        if home and home.endswith(f"ops.{namespace.name}"):
            return name
    return ""


def example(node: Any) -> Any:
    """A fake of the node's value in eager code, or None if there is none."""
    return node.meta.get(internals.EXAMPLE_VALUE) if isinstance(node, fx.Node) else None


def all_examples(node: fx.Node) -> list[Any]:
    return [example(node), *node.meta.get(STAND_INS, ())]


def returns(node: fx.Node, operand: fx.Node) -> bool:
    return any(example(node) is value for value in all_examples(operand))


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def is_number(node: fx.Node) -> bool:
    kinds = int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size
    return isinstance(example(node), kinds)


def is_ordinary(node: Any) -> bool:
    """Whether it is a dense tensor of no subclass, whose sizes do not depend on data."""
    value = example(node)
    return (
        internals.is_ordinary_fake(value)
        and value.layout == torch.strided
        and not value.is_nested
        and all(internals.hint(n) is not None for n in (*value.shape, *value.stride()))
    )


def is_cpu_float(node: Any) -> bool:
    return is_ordinary(node) and example(node).is_cpu and example(node).dtype in FLOAT_TYPES


def shape_of(node: Any) -> tuple[Any, ...]:
    """As captured. Later calls may have other sizes, so it must only choose between equals."""
    return tuple(map(internals.hint, example(node).shape))


def operands(node: fx.Node) -> list[fx.Node]:
    """The inputs that are, or may hold, tensors."""
    return [input for input in node.all_input_nodes if not is_number(input)]


def nodes_in(arguments: Any) -> list[fx.Node]:
    """Each as often as it stands there."""
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def first_operand(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("tensor"))


def keywords(node: fx.Node) -> dict[str, Any]:
    return dict(node.kwargs)


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def evaluate(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    arguments, named = fx.map_arg((node.args, node.kwargs), value_of)
    target: Any = node.target
    if node.op == "call_method":
        target, arguments = getattr(arguments[0], target), arguments[1:]
    return target(*arguments, **named)


def become(node: fx.Node, target: Callable[..., Any], /, *arguments: Any, **named: Any) -> None:
    """The node keeps its place, its users and its example."""
    node.op, node.target, node.args, node.kwargs = "call_function", target, arguments, named
    node.meta[OTHER_STRIDES] = True


def insert_call(before: fx.Node, target: Callable[..., Any], *arguments: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        return before.graph.call_function(target, arguments)
