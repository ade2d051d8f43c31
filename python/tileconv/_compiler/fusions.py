"""Merges neighbouring operators of ours. Each rule lets a node take in the one that feeds it.

The merged work happens at the later node's place, so `can_delay` must allow the move.

A checkpoint around the model may recompute in a newer graph, where numbers have become symbols. So
no rule may save other values of the same shapes only where a number is constant.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from tileconv._compiler import effects
from tileconv._compiler.concatenations import extend_concatenations
from tileconv._compiler.nodes import (
    ACTIVATE,
    CONVOLUTION,
    NORM,
    NORM_CONVOLUTION,
    PADDED_CONVOLUTION,
    PARTS,
    PLAIN_ARITHMETIC,
    SCALED_CONVOLUTION,
    WHY_LEFT,
    argument,
    become,
    example,
    is_cpu_float,
    is_tensor,
    keywords,
    name_of,
    nodes_in,
    shape_of,
)


class Fuser:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self.owners = graph, effects.owners(graph)
        returned = {self.owners[node] for node in graph.output_node().all_input_nodes}
        self._may_change = effects.written_memory(graph, self.owners) | returned

    def apply(self, *rules: Callable[[fx.Node], bool]) -> None:
        """After a merge, the rules see the node again, with all that it has taken in."""
        for node in self._graph.nodes:
            while any(rule(node) for rule in rules):
                pass

    def can_delay(self, producer: fx.Node, node: fx.Node) -> bool:
        # A merged node may read it twice, as in y + norm(y).
        if len(producer.users) > 1 or nodes_in((node.args, node.kwargs)).count(producer) > 1:
            return False
        moved = {self.owners[buffer] for buffer in _statistics_of(producer)}
        read = {self.owners[input] for input in producer.all_input_nodes}
        return not any(
            effects.disturbs(other)
            or any(self.owners[buffer] in read for buffer in _statistics_of(other))
            or any(self.owners[input] in moved for input in other.all_input_nodes)
            for other in effects.between(producer, node)
        )

    def silu(self, node: fx.Node) -> bool:
        """x * sigmoid(x)"""
        if not does_only(node, "scale"):
            return False
        factors = keywords(node)["input"], keywords(node)["scale"]
        for x, gate in factors, factors[::-1]:
            is_sigmoid = does_only(gate, "activation") and keywords(gate)["activation"] == "sigmoid"
            if is_sigmoid and keywords(gate)["input"] is x and self.can_delay(gate, node):
                merge(gate, node, ACTIVATE, keywords(gate) | {"activation": "silu"})
                node.meta[PARTS] = ["SiLU"]
                return True
        return False

    def epilogue(self, node: fx.Node) -> bool:
        """An add, an activation or both, after a norm, a scale or an add."""
        return self.take_in_producer(
            node,
            lambda producer, alike: (
                producer.target is ACTIVATE or (producer.target is NORM and alike)
            ),
        )

    def take_in_producer(self, node: fx.Node, suits: Callable[[fx.Node, bool], bool]) -> bool:
        """`suits` is also told whether what is added has the shape of the sum."""
        if node.target is not ACTIVATE or keywords(node)["scale"] is not None:
            return False
        input, residual = keywords(node)["input"], keywords(node)["residual"]
        same_shape = residual is None or shape_of(residual) == shape_of(input)
        choices = [(input, residual)]
        if residual is not None and same_shape:
            choices = sorted([(input, residual), (residual, input)], reverse=True)
        for producer, added in choices:
            if (
                suits(producer, same_shape)
                and keywords(producer)["activation"] == "none"
                and (added is None or keywords(producer)["residual"] is None)
                and example(producer).dtype == example(node).dtype
                and self.can_delay(producer, node)
            ):
                arguments = {name: keywords(node)[name] for name in ("activation", "slope")}
                arguments["residual"] = added or keywords(producer)["residual"]
                merge(producer, node, producer.target, keywords(producer) | arguments)
                return True
        return False

    def zero_padding(self, node: fx.Node) -> bool:
        if node.target is not CONVOLUTION or keywords(node)["transposed"]:
            return False
        pad, own = keywords(node)["input"], list(keywords(node)["padding"])
        rank = len(keywords(node)["stride"])
        amounts = zeros_added_by(pad, rank)
        if amounts is None or not all(type(amount) is int for amount in own):
            return False
        source = argument(pad, 0, "input")
        # The convolution now saves the source, and no longer a copy of it.
        if self.owners[source] in self._may_change or not self.can_delay(pad, node):
            return False
        if 0 in shape_of(source)[-rank:]:  # No convolution takes an empty axis.
            return False
        arguments = keywords(node) | {"input": source}
        if all(type(amount) is int and amount >= 0 for amount in amounts):
            pairs = own if len(own) > rank else [amount for amount in own for _ in range(2)]
            sums = [first + second for first, second in zip(pairs, amounts, strict=True)]
            target = CONVOLUTION
            arguments["padding"] = sums[::2] if sums[::2] == sums[1::2] else sums
        elif not any(own):  # Amounts that follow from sizes may turn out negative, and crop.
            target = PADDED_CONVOLUTION
            arguments |= {"before": amounts[::2], "after": amounts[1::2]}
            del arguments["padding"], arguments["transposed"], arguments["output_padding"]
        else:
            return False
        pad.meta[PARTS] = ["zero padding"]
        merge(pad, node, target, arguments)
        return True

    def prologue(self, node: fx.Node) -> bool:
        """A norm and its activation before a convolution. Their result is then never saved."""
        if node.target is not CONVOLUTION:
            return False
        norm = keywords(node)["input"]
        if norm.target is not NORM or keywords(norm)["residual"] is not None:
            return False
        if not self.can_delay(norm, node):
            return False
        arguments = {name: value for name, value in keywords(norm).items() if name != "residual"}
        for name, value in keywords(node).items():
            if name != "input":
                arguments[f"conv_{name}" if name in ("weight", "bias", "groups") else name] = value
        merge(norm, node, NORM_CONVOLUTION, arguments)
        return True

    def excitation(self, node: fx.Node) -> bool:
        """A scale for each map before a pointwise convolution, as in squeeze-and-excite."""
        if node.target is not CONVOLUTION or set(shape_of(keywords(node)["weight"])[2:]) != {1}:
            return False
        product = keywords(node)["input"]
        if not does_only(product, "scale") or not self.can_delay(product, node):
            return False
        shape = shape_of(product)
        shapes = [shape, (*shape[:2], *[1] * len(shape[2:]))]
        factors = [keywords(product)["input"], keywords(product)["scale"]]
        # The convolution now saves the factors, and no longer their product.
        if not self._may_change.isdisjoint(map(self.owners.get, factors)):
            return False
        for maps, scale in factors, factors[::-1]:
            if [shape_of(maps), shape_of(scale)] == shapes:
                arguments = keywords(node) | {"input": maps, "scale": scale}
                merge(product, node, SCALED_CONVOLUTION, arguments)
                return True
        return False


def _statistics_of(node: fx.Node) -> list[fx.Node]:
    found = map(node.kwargs.get, ("running_mean", "running_var"))
    return [buffer for buffer in found if isinstance(buffer, fx.Node)]


def does_only(node: fx.Node, step: str) -> bool:
    if node.target is not ACTIVATE:
        return False
    steps = "scale", "residual", "activation"
    return [name for name in steps if keywords(node)[name] not in (None, "none")] == [step]


def zeros_added_by(node: fx.Node, rank: int) -> list[Any] | None:
    """Before and after each spatial axis, if that is all that the node does."""
    if name_of(node) != "pad" or not is_cpu_float(node):
        return None
    amounts = argument(node, 1, "pad")
    if argument(node, 2, "mode", "constant") != "constant" or argument(node, 3, "value"):
        return None
    if not isinstance(amounts, (tuple, list)) or any(amounts[2 * rank :]):
        return None
    if any(map(is_tensor, amounts)):
        return None
    last_first = [*amounts, *[0] * 2 * rank]
    return [last_first[2 * axis + side] for axis in reversed(range(rank)) for side in (0, 1)]


def merge(producer: fx.Node, node: fx.Node, target: Any, arguments: dict[str, Any]) -> None:
    become(node, target, **arguments)
    node.meta[PARTS] = producer.meta[PARTS] + node.meta[PARTS]
    node.graph.erase_node(producer)


def _hand_back_lone_arithmetic(node: fx.Node) -> None:
    """torch's sum or product is exact, and as fast, unless it has a gradient to add up."""
    for step, function in ("scale", operator.mul), ("residual", operator.add):
        if does_only(node, step):
            input, other = keywords(node)["input"], keywords(node)[step]
            if shape_of(other) == shape_of(input) or not example(other).requires_grad:
                become(node, function, input, other)
                node.meta[WHY_LEFT] = PLAIN_ARITHMETIC


def fuse(graph: fx.Graph) -> None:
    extend_concatenations(graph)
    fuser = Fuser(graph)
    fuser.apply(fuser.silu, fuser.epilogue, fuser.zero_padding, fuser.prologue, fuser.excitation)
    for node in graph.nodes:
        _hand_back_lone_arithmetic(node)
