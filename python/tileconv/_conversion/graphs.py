"""What `convert` and `revert` do to our nodes in a torch.fx graph, traced or exported."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from tileconv import nn
from tileconv._convolution import stock
from tileconv._convolution.arguments import is_same, last_axis_first
from tileconv._convolution.call import convolve


def _is_computed(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_computed, value))
    return isinstance(value, fx.Proxy)


def _for_convolve(*arguments: Any) -> Any:
    stride, padding, dilation = arguments[5:8]
    if is_same(padding) and _is_computed([stride, dilation]):
        return None
    return stock.convolve(*arguments[:-1])


def _for_operator(
    input: Any,
    weight: Any,
    bias: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    algorithm: str = "auto",
) -> Any:
    # One entry may stand for all the axes, so two of padding are a pair only in 1-D.
    example = weight.node.meta.get("val") if isinstance(weight, fx.Proxy) else weight
    rank = len(stride) if example is None else example.dim() - 2
    if example is None and rank == 1 and len(padding) > 1:
        return None
    crop = None
    if len(padding) > rank and transposed:
        crop, padding = [-amount for amount in last_axis_first(padding)], [0] * rank
    elif len(padding) > rank:
        input, padding = stock.padded_evenly(input, padding)
    output = torch.ops.aten.convolution.default(
        input, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )
    return output if crop is None else torch.nn.functional.pad(output, crop)


# Each adds the nodes that stand for a call of its key and returns the last, or else None.
_REWRITES: dict[Any, Callable[..., Any]] = {
    convolve: _for_convolve,
    nn._pad_to_same: stock.pad_to_same,
    torch.ops.tileconv.convolution: _for_operator,
    torch.ops.tileconv.convolution_backward: lambda *arguments, **keywords: None,
}
_ALGORITHM_POSITIONS = {
    convolve: 10,
    torch.ops.tileconv.convolution: 9,
    torch.ops.tileconv.convolution_backward: 11,
}


def _target(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def _our_nodes(module: torch.nn.Module, targets: Container[Any]) -> Iterator[fx.Node]:
    """Those of the module's own graph, if it has one. Its code is then made anew."""
    # A module of torch.export.unflatten shares its graph with a GraphModule that is no child.
    owner = module if isinstance(module, fx.GraphModule) else vars(module).get("graph_module")
    if not isinstance(owner, fx.GraphModule):
        return
    if nodes := [node for node in owner.graph.nodes if _target(node) in targets]:
        yield from nodes
        owner.recompile()


def set_graph_algorithm(module: torch.nn.Module, algorithm: str) -> None:
    for node in _our_nodes(module, _ALGORITHM_POSITIONS):
        if len(node.args) > (position := _ALGORITHM_POSITIONS[_target(node)]):
            node.update_arg(position, algorithm)
        else:
            node.update_kwarg("algorithm", algorithm)


def revert_graph(module: torch.nn.Module) -> list[str]:
    """Returns the names of the nodes that stay ours."""
    left = []
    for node in _our_nodes(module, _REWRITES):
        as_proxy: Any = partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(node.graph))
        arguments, keywords = fx.map_arg((node.args, node.kwargs), as_proxy)
        with node.graph.inserting_before(node):
            replacement = _REWRITES[_target(node)](*arguments, **keywords)
        if replacement is None:
            left.append(node.name)
            continue
        replacement.node.meta = {
            key: value for key, value in node.meta.items() if key != "is_wrapped"
        }
        node.replace_all_uses_with(replacement.node)
        node.graph.erase_node(node)
    return left
