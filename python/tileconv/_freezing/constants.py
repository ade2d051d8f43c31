"""The constants of a frozen graph: placeholders with a known value, and what follows from them."""

from typing import Any

import torch
from torch import Tensor, fx

from tileconv import _torch_internals as internals
from tileconv._compiler import effects, strides
from tileconv._compiler.effects import Kind, kind_of
from tileconv._compiler.nodes import (
    NORM,
    OURS,
    STAND_INS,
    all_examples,
    evaluate,
    example,
    is_ordinary,
    name_of,
    nodes_in,
    operands,
)
from tileconv._freezing.source import storage_of

VALUE = "tileconv_value"  # In the `meta` of a placeholder that is no input: what it is given.
CHANGES = "tileconv_changes"  # This graph or another writes to it.


def is_constant(node: Any) -> bool:
    return isinstance(node, fx.Node) and VALUE in node.meta and not node.meta.get(CHANGES)


def value_of(node: fx.Node | None) -> Any:
    return None if node is None else node.meta[VALUE]


def add_constant(value: Tensor, beside: fx.Node) -> fx.Node:
    """`beside` is any tensor of the graph."""
    graph = beside.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = graph.placeholder("constant")
    node.target = node.name
    node.meta[VALUE] = value
    node.meta[internals.EXAMPLE_VALUE] = internals.fake_of(value, example(beside))
    return node


def _moved_statistics(node: fx.Node) -> list[fx.Node]:
    """Also in eval mode, a model may tell a norm to update them."""
    if node.target is NORM:
        statistics = node.kwargs["running_mean"], node.kwargs["running_var"]
        return nodes_in(statistics) if node.kwargs["use_input_stats"] else []
    return operands(node)[1:] if name_of(node).endswith(("batch_norm", "instance_norm")) else []


def changed_memory(graph: fx.Graph, owners: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    changed = effects.written_memory(graph, owners)
    changed |= {owners[tensor] for node in graph.nodes for tensor in _moved_statistics(node)}
    storages = {storage_of(node.meta.get(VALUE)) for node in changed} - {None}
    return changed | {node for node in graph.nodes if storage_of(node.meta.get(VALUE)) in storages}


def _computed(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """None if it draws random numbers."""
    before = torch.get_rng_state()
    result = evaluate(node, values.__getitem__)
    if torch.equal(before, torch.get_rng_state()):
        return result
    torch.set_rng_state(before)
    return None


def fold_constants(graph: fx.Graph) -> None:
    """Computes once what no input affects, such as a standardized weight."""
    owners = effects.owners(graph)
    written = changed_memory(graph, owners)
    for node in written:
        node.meta[CHANGES] = True
    values = {node: value_of(node) for node in graph.nodes if is_constant(node)}
    for node in list(graph.nodes):
        if node.target is internals.FREEZE.enter_autocast:
            return  # What follows may be computed in another type.
        if not node.op.startswith("call") or owners[node] in written:
            continue
        results = internals.leaves(example(node))
        on_cpu = results and all(
            internals.is_ordinary_fake(result) and result.is_cpu for result in results
        )
        is_pure = kind_of(node) is not Kind.OPAQUE or node.target is internals.FREEZE.weight_norm
        if not (on_cpu and is_pure and all(input in values for input in node.all_input_nodes)):
            continue
        if (value := _computed(node, values)) is None:
            continue
        if node.target in OURS and is_ordinary(node):  # A view may rely on eager's strides.
            value = strides.in_order(value, strides.order_of(value.shape, example(node).stride()))
        values[node] = value
        if is_ordinary(node):
            constant = add_constant(value, node)
            constant.meta[STAND_INS] = all_examples(node)
            values[constant], owners[constant] = value, constant
            node.replace_all_uses_with(constant)
            graph.erase_node(node)


def drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        is_idle = node.op.startswith("call") and kind_of(node) in (Kind.VIEW, Kind.NUMBER)
        if not node.users and (is_idle or VALUE in node.meta):
            graph.erase_node(node)
