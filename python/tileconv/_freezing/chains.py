"""Runs neighbouring operators of ours in one native call.

Each layer pushes the interpreter out of the caches, and the other threads wait while it comes back.
In a thin network at batch 1, that takes as long as several layers.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from tileconv import _C
from tileconv._compiler.nodes import OURS, become, insert_call, name_of, nodes_in
from tileconv._compiler.rewrite import copy_of


def _is_private_operator(node: fx.Node) -> bool:
    return node.target in OURS and name_of(node).startswith("_")


def _chain(nodes: list[fx.Node]) -> None:
    inside = set(nodes)
    read = [value for node in nodes for value in node.kwargs.values() if nodes_in(value)]
    given = list(dict.fromkeys(value for value in read if value not in inside))
    slots = {value: slot for slot, value in enumerate([*given, *nodes])}
    steps = [
        (
            f"tileconv::{name_of(node)}",
            {name: value for name, value in node.kwargs.items() if not nodes_in(value)},
            {name: slots[value] for name, value in node.kwargs.items() if nodes_in(value)},
        )
        for node in nodes
    ]
    wanted = [node for node in nodes if not inside.issuperset(node.users)]
    function: Any = functools.partial(
        _C.OperatorChain(len(given), steps, [*map(slots.get, wanted)])
    )
    function.__name__, function.__module__ = "chain", __name__  # For the generated code.
    results = insert_call(nodes[0], function, *given)
    for position, node in enumerate(wanted):
        become(node, operator.getitem, results, position)
    for node in reversed(nodes):
        if node.target is not operator.getitem:
            node.graph.erase_node(node)


def with_chains(graph: fx.Graph) -> Callable[..., Any] | None:
    """The same function, for plain tensors that nobody traces. None if it has nothing to chain."""
    copy = copy_of(graph)
    groups = itertools.groupby(copy.nodes, _is_private_operator)
    chains = [list(nodes) for are_ours, nodes in groups if are_ours]
    for nodes in chains:
        _chain(nodes)
    return fx.GraphModule(graph.owning_module or {}, copy).forward if chains else None
