"""cat(a, b, c) after cat(a, b) becomes cat(that, c), as in a densely connected block.

Each piece then gets one gradient, a slice, and not one from every later layer.
"""

from typing import Any

import torch
from torch import fx

from tileconv._compiler import effects
from tileconv._compiler.nodes import (
    CONCATENATIONS,
    OURS,
    argument,
    become,
    example,
    is_cpu_float,
    name_of,
    nodes_in,
)


def _is_concatenation(node: fx.Node) -> bool:
    return name_of(node) in CONCATENATIONS and effects.kind_of(node) is effects.Kind.FRESH


def _is_private(node: fx.Node) -> bool:
    """Whether its users neither change it nor let anybody see its gradient."""
    return all(
        _is_concatenation(user)
        or (
            user.target in OURS
            and nodes_in(user.kwargs).count(node) == 1
            and user.kwargs["input"] is node
        )
        for user in node.users
    )


def extend_concatenations(graph: fx.Graph) -> None:
    known: dict[tuple[Any, ...], fx.Node] = {}  # By their axis and their pieces.
    for node in graph.nodes:
        if known and effects.disturbs(node):
            known.clear()
        if not _is_concatenation(node):
            continue
        pieces = argument(node, 0, "tensors")
        axis = argument(node, 1, "dim", node.kwargs.get("axis", 0))
        if not isinstance(pieces, (tuple, list)) or not all(
            is_cpu_float(piece) and example(piece).dtype == example(node).dtype for piece in pieces
        ):
            continue
        if earlier := known.get((axis, *pieces[:-1])):
            become(node, torch.cat, [earlier, pieces[-1]], axis)
        # An add would hand the slice on to its terms.
        are_ours = all(p.target in OURS and p.kwargs.get("residual") is None for p in pieces)
        if are_ours and all(map(_is_private, [node, *pieces])):
            known[(axis, *pieces)] = node
