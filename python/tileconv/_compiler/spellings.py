"""Turns each spelling of an operation into a call of our operator for it.

A function here has the parameters of torch's function of that name, and is called with the node's
arguments. Dynamo has run the node on fake tensors, so they are valid.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from tileconv._compiler import effects, nodes
from tileconv._compiler.effects import Kind
from tileconv._compiler.nodes import example, is_cpu_float, is_tensor, name_of, shape_of
from tileconv._convolution.arguments import same_padding_for_kernel
from tileconv._convolution.call import convolve

Call = tuple[Any, dict[str, Any], str]  # The operator, its arguments, and the operation in words.
Spelling = Callable[..., Call]

_SPELLINGS: dict[str, Spelling] = {}  # Where torch.X differs from F.X, it is under "torch.X".
_NO_ACTIVATION = {"residual": None, "activation": "none", "slope": 0.0}


class _NoMatch(Exception):
    """Its text tells the user why."""


def _require(condition: object, reason: str = "tileconv has no kernel for these arguments") -> None:
    if not condition:
        raise _NoMatch(reason)


def _spells(*names: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        _SPELLINGS.update(dict.fromkeys(names, spelling))
        return spelling

    return register


def _spells_each_rank(pattern: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        _SPELLINGS.update({pattern.format(rank): partial(spelling, rank) for rank in (1, 2, 3)})
        return spelling

    return register


def _listed(value: Any, length: int = 1) -> list[Any]:
    entries = list(value) if isinstance(value, (tuple, list)) else [value]
    for entry in entries:
        is_size = isinstance(entry, fx.Node) and nodes.is_number(entry)
        _require(type(entry) is int or (is_size and not isinstance(example(entry), tuple)))
    return entries * length if len(entries) == 1 else entries


# Convolutions


@_spells("convolution")  # torch's, and ours in a converted model.
def _convolution(
    input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: Any, algorithm: str = "auto",
) -> Call:  # fmt: skip
    rank = example(weight).dim() - 2
    _require(1 <= rank <= 3)
    arguments = {
        "input": input, "weight": weight, "bias": bias, "stride": _listed(stride, rank),
        "padding": padding if isinstance(padding, str) else _listed(padding, rank),
        "dilation": _listed(dilation, rank), "transposed": transposed,
        "output_padding": _listed(output_padding or 0, rank), "groups": groups,
        "algorithm": algorithm,
    }  # fmt: skip
    kernel = list(example(weight).shape[2:])
    if padding == "valid":
        arguments["padding"] = [0] * rank
    elif padding == "same" and all(type(n) is int for n in kernel + arguments["dilation"]):
        dilations = arguments["dilation"]
        arguments["padding"] = same_padding_for_kernel(input, kernel, [1] * rank, dilations)
    if isinstance(arguments["padding"], str) or example(input).dim() == rank + 1:
        return convolve, {"rank": rank, **arguments}, "convolution"
    return nodes.CONVOLUTION, arguments, "convolution"


@_spells_each_rank("conv{}d")
def _plain_convolution(
    rank: int, input: Any, weight: Any, bias: Any = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1,
) -> Call:  # fmt: skip
    return _convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


@_spells_each_rank("conv_transpose{}d")
def _transposed_convolution(
    rank: int, input: Any, weight: Any, bias: Any = None,
    stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> Call:  # fmt: skip
    return _convolution(
        input, weight, bias, stride, padding, dilation, True, output_padding, groups
    )


@_spells("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Call:
    return nodes.LINEAR, {"input": input, "weight": weight, "bias": bias}, "linear"


# Norms


def _norm(
    kind: str, input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    use_input_stats: bool, momentum: Any, eps: Any, groups: Any = 1,
) -> Call:  # fmt: skip
    _require(momentum is not None and not is_tensor(momentum) and not is_tensor(eps))
    arguments = {
        "input": input, "kind": kind, "groups": groups, "weight": weight, "bias": bias,
        "running_mean": running_mean, "running_var": running_var,
        "use_input_stats": use_input_stats, "momentum": momentum, "eps": eps,
    }  # fmt: skip
    return nodes.NORM, arguments | _NO_ACTIVATION, f"{kind} norm"


@_spells("batch_norm")
def _batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Call:  # fmt: skip
    return _norm("batch", input, weight, bias, running_mean, running_var, training, momentum, eps)


@_spells("torch.batch_norm")
def _unchecked_batch_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    training: bool, momentum: Any, eps: Any, cudnn_enabled: bool,
) -> Call:  # fmt: skip
    # Our operator refuses what F.batch_norm refuses.
    _require(math.prod(shape_of(input)) > shape_of(input)[1] and type(eps) is float and eps > 0)
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@_spells("instance_norm")
def _instance_norm(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Call:  # fmt: skip
    statistics = running_mean, running_var, use_input_stats
    return _norm("instance", input, weight, bias, *statistics, momentum, eps)


@_spells("torch.instance_norm")
def _unchecked_instance_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    use_input_stats: bool, momentum: Any, eps: Any, cudnn_enabled: bool,
) -> Call:  # fmt: skip
    _require(math.prod(shape_of(input)[2:]) > 1)
    statistics = running_mean, running_var, use_input_stats
    return _norm("instance", input, weight, bias, *statistics, momentum, eps)


@_spells("group_norm")
def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None,
    eps: Any = 1e-5, cudnn_enabled: bool = True,
) -> Call:  # fmt: skip
    _require(type(num_groups) is not int or math.prod(shape_of(input)) != num_groups)
    return _norm("group", input, weight, bias, None, None, True, 0.0, eps, num_groups)


@_spells("layer_norm")
def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None,
    eps: Any = 1e-5, cudnn_enable: bool = True,
) -> Call:  # fmt: skip
    arguments = {"input": input, "weight": weight, "bias": bias, "eps": eps}
    return (
        nodes.LAYER_NORM,
        arguments | {"normalized_shape": _listed(normalized_shape)},
        "layer norm",
    )


# Activations, sums and products


def _activate(words: str, input: Any, **arguments: Any) -> Call:
    return nodes.ACTIVATE, {"input": input, "scale": None, **_NO_ACTIVATION, **arguments}, words


def _activation(name: str, words: str, input: Any, inplace: bool = False) -> Call:
    return _activate(words, input, activation=name)


for _name, _words in nodes.ACTIVATIONS.items():  # Those with settings are spelt again below.
    _SPELLINGS[_name] = partial(_activation, _name, _words)


@_spells("leaky_relu")
def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Call:
    _require(not is_tensor(negative_slope))
    return _activate("LeakyReLU", input, activation="leaky_relu", slope=negative_slope)


@_spells("hardtanh")
def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Call:
    _require((min_val, max_val) == (0, 6))
    return _activate("ReLU6", input, activation="relu6")


@_spells("gelu")
def _gelu(input: Any, approximate: str = "none") -> Call:
    return _activate("GELU", input, activation="gelu_tanh" if approximate == "tanh" else "gelu")


def _unexpanded(operand: Any) -> Any:
    """Our operator broadcasts by itself, and then sums the gradient in a fixed order."""
    if name_of(operand) not in ("expand", "expand_as"):
        return operand
    # Nobody may ask for the gradient of the expanded view, nor have made it in another grad mode.
    users = operand.users
    if any(name_of(user) not in ("add", "mul") for user in users) or any(
        effects.kind_of(other) is Kind.OPAQUE for other in effects.between(operand, max(users))
    ):
        return operand
    return operand.args[0]


def _full_and_other(first: Any, second: Any) -> tuple[Any, Any]:
    _require(is_tensor(first) and is_tensor(second), nodes.PLAIN_ARITHMETIC)
    for full, other in (first, second), (second, first):
        if _unexpanded(full) is full and _broadcasts_to(other, full):
            # A tensor without axes would lose its say in the type of the result.
            alike = _has_same_sizes(other, full) and example(other).dtype == example(full).dtype
            return full, _unexpanded(other) if alike else other
    raise _NoMatch("both operands are broadcast")


def _broadcasts_to(small: fx.Node, full: fx.Node) -> bool:
    pairs = zip(reversed(shape_of(small)), reversed(shape_of(full)), strict=False)
    return len(shape_of(small)) <= len(shape_of(full)) and all(n in (1, m) for n, m in pairs)


def _has_same_sizes(first: fx.Node, second: fx.Node) -> bool:
    """In every call, and not only in the one that was captured."""
    return str(example(first).shape) == str(example(second).shape)


@_spells("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Call:
    _require(alpha == 1)
    full, other = _full_and_other(input, other)
    return _activate("add", full, residual=other)


@_spells("mul")
def _mul(input: Any, other: Any) -> Call:
    full, other = _full_and_other(input, other)
    return _activate("scale", full, scale=other)


# Pooling


def _window(rank: int, input: Any, kernel_size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    kernel = _listed(kernel_size, rank)
    strides = _listed(stride or kernel, rank)
    return {"input": input, "kernel": kernel, "stride": strides, "padding": _listed(padding, rank)}


@_spells_each_rank("max_pool{}d")
def _max_pool(
    rank: int, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Call:  # fmt: skip
    arguments = _window(rank, input, kernel_size, stride, padding)
    arguments |= {"dilation": _listed(dilation, rank), "ceil_mode": bool(ceil_mode)}
    return nodes.MAX_POOL, arguments, "max pool"


@_spells_each_rank("avg_pool{}d")
def _avg_pool(
    rank: int, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
) -> Call:  # fmt: skip
    arguments = _window(rank, input, kernel_size, stride, padding)
    arguments |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return nodes.AVG_POOL, arguments | {"divisor_override": divisor_override}, "average pool"


@_spells_each_rank("adaptive_avg_pool{}d")
def _adaptive_avg_pool(rank: int, input: Any, output_size: Any) -> Call:
    arguments = {"input": input, "output_size": _listed(output_size, rank)}
    return nodes.ADAPTIVE_AVG_POOL, arguments, "average pool"


@_spells("mean")
def _mean(input: Any, dim: Any = None, keepdim: bool = False) -> Call:
    _require(example(input).dim() > 0)
    dims = list(range(example(input).dim())) if dim in (None, (), []) else _listed(dim)
    return nodes.MEAN, {"input": input, "dims": dims, "keepdim": keepdim}, "mean"


def _spelling_of(node: fx.Node) -> Spelling | None:
    name = effects.plain_name(node)
    is_functional = getattr(node.target, "__module__", None) == "torch.nn.functional"
    return (None if is_functional else _SPELLINGS.get(f"torch.{name}")) or _SPELLINGS.get(name)


def _match(node: fx.Node, spelling: Spelling, overwritten: Callable[[fx.Node], bool]) -> Call:
    inputs = nodes.operands(node)
    _require(nodes.MUST_STAY not in node.meta, node.meta.get(nodes.MUST_STAY, ""))
    _require(effects.kind_of(node) is not Kind.IN_PLACE, "it works in place, on a shared tensor")
    _require(all(map(nodes.is_ordinary, [node, *inputs])) and effects.kind_of(node) is Kind.FRESH)
    _require(example(node).dtype in nodes.FLOAT_TYPES, "its type has no kernel")
    try:
        inspect.signature(spelling).bind(*node.args, **node.kwargs)
    except TypeError:
        _require(False)
    call = spelling(*node.args, **node.kwargs)
    if call[0] not in nodes.CONVOLUTIONS:
        _require(example(node).is_cpu, "it is not on the CPU")
        _require(all(map(is_cpu_float, inputs)))
        # Our backward pass may read an operand that torch's would not.
        _require(not any(map(overwritten, inputs)), "an operand is changed in place later")
    return call


def use_our_operators(graph: fx.Graph) -> None:
    owners = effects.owners(graph)
    last_write = {owners[t]: node for node in graph.nodes for t in effects.written_by(node)}

    def overwritten_after(node: fx.Node, operand: fx.Node) -> bool:
        return last_write.get(owners[operand], node) > node

    for node in graph.nodes:
        if not (is_tensor(node) and (spelling := _spelling_of(node))):
            continue
        try:
            operator, arguments, words = _match(node, spelling, partial(overwritten_after, node))
        except _NoMatch as reason:
            node.meta[nodes.WHY_LEFT] = str(reason)
        else:
            before = node.all_input_nodes
            nodes.become(node, operator, **arguments)
            node.meta[nodes.PARTS] = [words]
            for unused in [input for input in before if not input.users]:
                graph.erase_node(unused)  # An `expand`.
