"""Makes activations channels-last, where nothing can tell.

Memory is *pinned* if it or a view of it leaves the graph, or reaches an operation that might notice
strides. It gets eager's strides where it is made, and all its users read that one tensor. So views,
writes and gradients with respect to it are as in eager code.
"""

import math

from torch import fx

from tileconv import _torch_internals as internals
from tileconv._compiler import effects, strides
from tileconv._compiler.effects import Kind, kind_of
from tileconv._compiler.nodes import (
    ACTIVATE,
    ADAPTIVE_AVG_POOL,
    CONCATENATIONS,
    FROZEN_CONVOLUTIONS,
    MEAN,
    NORM,
    OTHER_STRIDES,
    SHOWS_GRADIENT,
    TRAINED_CONVOLUTIONS,
    argument,
    example,
    first_operand,
    insert_call,
    is_cpu_float,
    name_of,
    operands,
    shape_of,
)

_BLIND = Kind.NUMBER, Kind.FRESH, Kind.VIEW, Kind.IN_PLACE
_REORDERING = "permute", "transpose", "movedim"


def _is_map(node: fx.Node) -> bool:
    """Whether it is a batch of feature maps, for which the layout makes a difference."""
    return (
        is_cpu_float(node) and example(node).dim() in (4, 5) and math.prod(shape_of(node)[2:]) > 1
    )


def _is_convolution(node: fx.Node) -> bool:
    return node.target in TRAINED_CONVOLUTIONS


def _minds_layout(node: fx.Node) -> bool:
    """Whether strides matter to torch's CPU kernel, although they should not."""
    name = name_of(node)
    if name == "interpolate":  # Its two kernels pick different pixels.
        factors = internals.leaves(argument(node, 2, "scale_factor") or 1)
        is_fractional = any(isinstance(factor, fx.Node) or factor % 1 for factor in factors)
        return is_fractional and argument(node, 3, "mode", "nearest") == "nearest"
    if name in ("pixel_shuffle", "pixel_unshuffle"):
        return example(node).dim() == 5
    # In channels-last, group norm's backward crashes if its input needs no gradient. That of the
    # others can be wrong for a single sample.
    return name in ("group_norm", "batch_norm", "instance_norm")


def _given_its_gradient(node: fx.Node) -> list[fx.Node]:
    """The maps among its operands that may get the result's gradient itself, or a view of it."""
    if node.target in (ACTIVATE, NORM):
        hands_on = node.kwargs["residual"] is not None and node.kwargs["activation"] == "none"
    else:
        hands_on = name_of(node) in ("add", "sub", "clone", *CONCATENATIONS)
    return [n for n in operands(node) if hands_on and example(n).dim() == example(node).dim()]


class _Layouts:
    def __init__(self, graph: fx.Graph) -> None:
        self.nodes = list(graph.nodes)
        self.kinds = {node: kind_of(node) for node in self.nodes}
        self.owners = effects.owners(graph)
        fussy = list(filter(_minds_layout, self.nodes))
        seeing = [node for node in self.nodes if self.kinds[node] not in _BLIND] + fussy
        self.pinned = {self.owners[input] for node in seeing for input in operands(node)}
        self.pinned.update(fussy)  # So their gradients come in eager's order.
        self.reaches_convolution: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if self.owners[node] not in self.pinned and any(
                self._leads_on(node, user) for user in node.users
            ):
                self.reaches_convolution.add(node)
        self.unlike_eager: set[fx.Node] = set()
        self.channels_last: set[fx.Node] = set()  # A guess, which only decides about copies.
        self.copies: dict[fx.Node, fx.Node] = {}  # Channels-last ones that are still up to date.

    def _leads_on(self, node: fx.Node, user: fx.Node) -> bool:
        if _is_convolution(user):
            return user.kwargs["input"] is node and _is_map(node)
        return user in self.reaches_convolution

    def _wanted_channels_last(self, node: fx.Node) -> list[fx.Node]:
        """The operands that the node should read in that layout."""
        if _is_convolution(node):
            input = first_operand(node)
            # For a single convolution, two copies would cost more than they save.
            pays = input in self.channels_last or node in self.reaches_convolution
            return [input] if pays and _is_map(input) and input is not node.kwargs["weight"] else []
        if self.kinds[node] not in (Kind.FRESH, Kind.IN_PLACE) or not _is_map(node):
            return []
        maps = [
            input
            for input in operands(node)
            if _is_map(input) and shape_of(input)[2:] == shape_of(node)[2:]
        ]
        if self.channels_last.isdisjoint(maps):
            return []
        target = first_operand(node) if self.kinds[node] is Kind.IN_PLACE else None
        if target is not None and target not in self.channels_last:
            return []
        return [input for input in maps if input not in self.channels_last]

    def _read_channels_last(self, node: fx.Node, input: fx.Node) -> None:
        if input not in self.copies:
            copy = self.copies[input] = insert_call(node, strides.channels_last, input)
            copy.meta[internals.EXAMPLE_VALUE] = example(input)
            self.unlike_eager.add(copy)
            self.channels_last.add(copy)
        node.replace_input_with(input, self.copies[input])

    def _restore_strides(self, node: fx.Node) -> None:
        eager_strides: list = [internals.hint(stride) for stride in example(node).stride()]
        users = list(node.users)
        order = strides.order_of(shape_of(node), eager_strides)
        restored = insert_call(node.next, strides.in_order, node, order)
        restored.meta[internals.EXAMPLE_VALUE] = example(node)
        for user in users:
            user.replace_input_with(node, restored)

    def _keeps_channels_last(self, node: fx.Node) -> bool:
        if node.target in FROZEN_CONVOLUTIONS:  # Whatever it reads.
            return _is_map(node)
        if name_of(node) in _REORDERING:
            return False
        inputs = [first_operand(node)] if _is_convolution(node) else operands(node)
        holds_maps = _is_map(node) or isinstance(example(node), (tuple, list))
        return holds_maps and not self.channels_last.isdisjoint(inputs)

    def choose(self) -> None:
        disturbing = set(filter(effects.disturbs, self.nodes))
        for node in self.nodes:
            for input in self._wanted_channels_last(node):
                self._read_channels_last(node, input)
            if node in disturbing:
                self.copies.clear()
            kind = self.kinds[node]
            sources = operands(node) if kind is Kind.FRESH else [first_operand(node)]
            if kind not in (Kind.FRESH, Kind.VIEW, Kind.IN_PLACE):
                continue
            if not node.meta.get(OTHER_STRIDES) and self.unlike_eager.isdisjoint(sources):
                continue
            if kind is Kind.FRESH and node in self.pinned:
                self._restore_strides(node)
                continue
            self.unlike_eager.add(node)
            if self._keeps_channels_last(node):
                self.channels_last.add(node)


def choose_layouts(graph: fx.Graph) -> None:
    layouts = _Layouts(graph)
    # Our mean's gradient is an expanded view, which a hook or a user's function could notice.
    seen: set[fx.Node] = set()
    for node in graph.nodes:
        owner = layouts.owners[node]
        if (
            owner in layouts.pinned
            or owner in seen
            or layouts.kinds[owner] is not Kind.FRESH
            or not seen.isdisjoint(_given_its_gradient(node))
        ):
            seen.add(node)
        if node.target is NORM:
            node.meta[SHOWS_GRADIENT] = node.kwargs["residual"] in seen
    means = [node for node in graph.nodes if node.target in (MEAN, ADAPTIVE_AVG_POOL)]
    exposed = [node for node in means if first_operand(node) in seen]
    layouts.choose()
    for node in exposed:
        dense = insert_call(node, strides.with_dense_gradient, first_operand(node))
        dense.meta[internals.EXAMPLE_VALUE] = example(first_operand(node))
        node.update_kwarg("input", dense)
