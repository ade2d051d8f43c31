"""The fusions of a frozen graph, where weights are constants and nothing is saved for backward."""

from typing import Any

import torch
from torch import Tensor, fx

from tileconv._compiler.fusions import Fuser, does_only, merge, zeros_added_by
from tileconv._compiler.nodes import (
    ACTIVATE,
    CONVOLUTION,
    FROZEN_CONVOLUTION,
    FROZEN_EXPANSION,
    FROZEN_LINEAR,
    LINEAR,
    NORM,
    become,
    example,
    insert_call,
    is_cpu_float,
    keywords,
    nodes_in,
    shape_of,
)
from tileconv._freezing.constants import add_constant, is_constant, value_of

_FROZEN = {CONVOLUTION: FROZEN_CONVOLUTION, LINEAR: FROZEN_LINEAR}
_GEOMETRY = "stride", "padding", "dilation", "transposed", "output_padding", "groups", "algorithm"
_NORM_TENSORS = "running_mean", "running_var", "weight", "bias"


def _is_bare_layer(node: Any) -> bool:
    """Whether it is a frozen layer whose result has not been through an activation."""
    return node.target in _FROZEN.values() and node.kwargs["activation"] == "none"


def _channel_axis(layer: fx.Node) -> int:
    return 1 if layer.target is FROZEN_CONVOLUTION else example(layer).dim() - 1


def _per_channel(operand: Any, layer: fx.Node) -> Tensor | None:
    """A constant as one number for each channel of the layer's result, if that is what it is."""
    if not is_constant(operand) or value_of(operand).dim() > example(layer).dim():
        return None
    value, axis = value_of(operand), _channel_axis(layer)
    sizes = (1,) * (example(layer).dim() - value.dim()) + tuple(value.shape)
    channels = shape_of(layer)[axis]
    if value.numel() != sizes[axis] or sizes[axis] not in (1, channels):
        return None
    return value.double().flatten().expand(channels)


def _as_affine(node: fx.Node, layer: fx.Node) -> tuple[Any, Any] | None:
    """The scale and the shift of each channel, if the node applies just those to the layer."""
    given = keywords(node)
    if does_only(node, "scale") and (scale := _per_channel(given["scale"], layer)) is not None:
        return scale, 0
    if (
        does_only(node, "residual")
        and (shift := _per_channel(given["residual"], layer)) is not None
    ):
        return torch.ones_like(shift), shift
    if node.target is not NORM or given["use_input_stats"] or _channel_axis(layer) != 1:
        return None
    if given["residual"] is not None or given["activation"] != "none":
        return None
    if not all(given[name] is None or is_constant(given[name]) for name in _NORM_TENSORS):
        return None
    mean, variance, weight, bias = (value_of(given[name]) for name in _NORM_TENSORS)
    scale = (variance.double() + given["eps"]).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _scaled(weight: Tensor, scale: Tensor, layer: fx.Node) -> Tensor:
    groups = keywords(layer).get("groups", 1)
    by_group = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    shape = (groups, 1, -1, 1) if keywords(layer).get("transposed") else (groups, -1, 1, 1)
    return (by_group * scale.view(shape)).to(weight.dtype).reshape(weight.shape)


def _is_plain_2d(layer: fx.Node) -> bool:
    return (
        layer.target is FROZEN_CONVOLUTION
        and example(layer).dim() == 4
        and example(layer).dtype == torch.float32
        and layer.kwargs["residual"] is None
        and not layer.kwargs["transposed"]
        and all(step == 1 for step in keywords(layer)["dilation"])
    )


class _Folder(Fuser):
    def _constant(self, value: Tensor | None, beside: fx.Node) -> fx.Node | None:
        if value is None:
            return None
        node = add_constant(value, beside)
        self.owners[node] = node
        return node

    def constant_padding(self, node: fx.Node) -> bool:
        """A trace would keep amounts that follow from sizes as constants."""
        if node.target is not CONVOLUTION:
            return False
        amounts = zeros_added_by(keywords(node)["input"], len(keywords(node)["stride"])) or [None]
        return all(type(n) is int and n >= 0 for n in amounts) and self.zero_padding(node)

    def frozen_layer(self, node: fx.Node) -> bool:
        if node.target not in _FROZEN or not is_cpu_float(node):
            return False
        given = keywords(node)
        geometry = {name: given[name] for name in _GEOMETRY if name in given}
        if nodes_in(geometry) or not (
            is_constant(given["weight"])
            and value_of(given["weight"]).dim() >= 2
            and value_of(given["weight"]).numel() > 0
            and (given["bias"] is None or is_constant(given["bias"]))
        ):
            return False
        operands = {name: given[name] for name in ("input", "weight", "bias")}
        epilogue = {"residual": None, "activation": "none", "slope": 0.0}
        become(node, _FROZEN[node.target], **operands, **epilogue, **geometry)
        return True

    def affine(self, node: fx.Node) -> bool:
        """A norm with running statistics, or a constant scale or shift, goes into the weights."""
        if node.target not in (NORM, ACTIVATE):
            return False
        layer = keywords(node)["input"]
        if not (_is_bare_layer(layer) and layer.kwargs["residual"] is None):
            return False
        if example(layer).dtype != example(node).dtype or not self.can_delay(layer, node):
            return False
        if (affine := _as_affine(node, layer)) is None:
            return False
        scale, shift = affine
        weight, bias = (value_of(keywords(layer)[name]) for name in ("weight", "bias"))
        bias = (0 if bias is None else bias) * scale + shift
        folded = {"weight": _scaled(weight, scale, layer), "bias": bias.to(weight.dtype)}
        if not all(value.isfinite().all() for value in folded.values()):
            return False  # Infinities of both signs would meet in the sums.
        nodes = {name: self._constant(value, node) for name, value in folded.items()}
        merge(layer, node, layer.target, keywords(layer) | nodes)
        return True

    def in_store(self, node: fx.Node) -> bool:
        """An add, an activation or both, after a layer."""
        return self.take_in_producer(node, lambda producer, _: producer.target in _FROZEN.values())

    def own_weights(self, node: fx.Node) -> bool:
        """A weight carries its layer's packed copy. Under autocast, it is cast now."""
        if node.target in _FROZEN.values():
            dtype, input = example(node).dtype, keywords(node)["input"]
            for name in "weight", "bias":
                value = value_of(keywords(node)[name])
                own = None if value is None else value.to(dtype).contiguous().detach()
                node.update_kwarg(name, self._constant(own, node))
            if example(input).dtype != dtype:
                cast = insert_call(node, torch.ops.aten.to.dtype, input, dtype)
                cast.meta = {**input.meta}
                self.owners[cast] = cast
                node.update_kwarg("input", cast)
        return False

    def expansion(self, node: fx.Node) -> bool:
        """A pointwise layer before a depthwise one. Its result then never leaves the cache."""
        if not (_is_plain_2d(node) and _is_plain_2d(pointwise := keywords(node)["input"])):
            return False
        first, second = keywords(pointwise), keywords(node)
        if not (
            shape_of(first["weight"])[2:] == (1, 1)
            and {first["groups"], *first["stride"]} == {1}
            and not any(first["padding"])
            and shape_of(second["weight"])[:2] == (second["groups"], 1)
            and first["algorithm"] == second["algorithm"]
            and self.can_delay(pointwise, node)
        ):
            return False
        of_each = "weight", "bias", "activation", "slope"
        arguments = {"input": first["input"]} | {f"first_{name}": first[name] for name in of_each}
        arguments |= {name: second[name] for name in (*of_each, "stride", "padding", "algorithm")}
        merge(pointwise, node, FROZEN_EXPANSION, arguments)
        return True


def fold_layers(graph: fx.Graph) -> None:
    folder = _Folder(graph)
    folder.apply(
        folder.silu,
        folder.constant_padding,
        folder.frozen_layer,
        folder.affine,
        folder.in_store,
        folder.epilogue,
    )
    folder.apply(folder.own_weights)
    folder.apply(folder.expansion)
