"""The last pass: lets neighbouring operators hand each other more than one tensor.

aten/fused/norm.h says what. The linked operators take and give lists, which no other pass follows.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from tileconv._compiler import effects, strides
from tileconv._compiler.nodes import (
    CONCATENATIONS,
    CONVOLUTION,
    NORM,
    NORM_CONVOLUTION,
    OURS,
    SCALED_CONVOLUTION,
    SHOWS_GRADIENT,
    insert_call,
    is_cpu_float,
    keywords,
    name_of,
    nodes_in,
)

_LINKED: dict[Any, Any] = {
    CONVOLUTION: torch.ops.tileconv._linked_convolution.default,
    NORM: torch.ops.tileconv._linked_norm.default,
    NORM_CONVOLUTION: torch.ops.tileconv._linked_norm_convolution.default,
    SCALED_CONVOLUTION: torch.ops.tileconv._linked_convolution.default,
}


def _channels_last(links: list[Tensor]) -> list[Tensor]:
    """The links of a tensor don't hold for its copy."""
    tensor = strides.channels_last(links[0])
    return links if tensor is links[0] else [tensor]


def _path_to_batch_norm(node: fx.Node) -> list[fx.Node]:
    """From a convolution to its only user, if that measures the batch. Otherwise it is empty."""
    if node.target not in _LINKED or node.target is NORM or not is_cpu_float(node):
        return []
    path = [node]
    while len(path[-1].users) == 1:
        (user,) = path[-1].users
        if user.target is not strides.channels_last:
            measures = (
                user.target in (NORM, NORM_CONVOLUTION)
                and user.kwargs["kind"] == "batch"
                and user.kwargs["use_input_stats"] is True
                and user.kwargs["input"] is path[-1]
                and nodes_in(user.kwargs).count(path[-1]) == 1
                # The convolution would read that same tensor, after a hook might have changed it.
                and not user.meta.get(SHOWS_GRADIENT)
            )
            return [*path, user] if measures else []
        path.append(user)
    return []


def _readers(node: fx.Node) -> list[fx.Node]:
    """Its users, and in the place of a change of layout, those of that."""
    found = (_readers(u) if u.target is strides.channels_last else [u] for u in node.users)
    return sorted({reader for readers in found for reader in readers})


def _is_shared_norm(node: fx.Node) -> bool:
    """Our operators neither change an operand nor give it away, so none can notice an alias."""
    readers = _readers(node) if node.target is NORM else []
    return len(readers) > 1 and all(reader.target in OURS for reader in readers)


def _give_alias(reader: fx.Node, result: fx.Node, alias: fx.Node) -> None:
    for input in reader.all_input_nodes:
        if input is result:
            reader.replace_input_with(input, alias)
        elif input.target is strides.channels_last and input.args[0] is result:
            reader.replace_input_with(input, insert_call(reader, strides.channels_last, alias))
            if not input.users:
                reader.graph.erase_node(input)


def _end_of_bypass(node: fx.Node) -> fx.Node | None:
    """The add or cat in which a norm-convolution's input joins what is made of its output."""
    if node.target is not NORM_CONVOLUTION:
        return None
    input = keywords(node)["input"]
    source = input.args[0] if input.target is strides.channels_last else input
    joins = [
        user
        for user in (*input.users, *source.users)
        if user > node and name_of(user) in ("add", *CONCATENATIONS) and "out" not in user.kwargs
    ]
    if not joins:
        return None
    join, made = min(joins), {node}
    for other in effects.between(node, join):
        changes_layout = other.target is strides.channels_last
        if not changes_layout and effects.disturbs(other):
            return None
        # Unless the join's gradient reaches the output anyway, the node would now run in vain, and
        # its parameters' hooks with it.
        carries = changes_layout or other.target in OURS or name_of(other) in ("add", "mul")
        if carries and not made.isdisjoint(other.all_input_nodes):
            made.add(other)
    return None if made.isdisjoint(join.all_input_nodes) else join


def _unless_copied(passed: Tensor, input: Tensor, source: Tensor) -> Tensor:
    """A channels-last copy would change the strides of the join's result."""
    return passed if input is source else source


def _pass_on_input(node: fx.Node, input: fx.Node, join: fx.Node) -> fx.Node:
    """Returns the node's list without its last entry, which it gives to `join`."""
    users = list(node.users)
    links = insert_call(node.next, operator.getitem, node, slice(-1))
    for user in users:
        user.replace_input_with(node, links)
    passed = insert_call(node.next, operator.getitem, node, -1)
    if input.target is strides.channels_last and input not in join.all_input_nodes:
        (source,) = input.all_input_nodes
        join.replace_input_with(source, insert_call(join, _unless_copied, passed, input, source))
    else:
        join.replace_input_with(input, passed)
    return links


def _become_linked(node: fx.Node, takes_list: bool, gives_more: bool, passes_on: bool) -> None:
    arguments = keywords(node)
    if node.target not in (NORM, NORM_CONVOLUTION):
        arguments.setdefault("scale", None)
    elif not takes_list:
        arguments["input"] = [arguments["input"]]
    arguments["twice" if node.target is NORM else "offers"] = gives_more
    if node.target is NORM_CONVOLUTION:
        arguments["passes_on"] = passes_on
    node.target, node.kwargs = _LINKED[node.target], arguments


def link(graph: fx.Graph) -> None:
    paths = list(filter(None, map(_path_to_batch_norm, graph.nodes)))
    offering = {node for path in paths for node in path[:-1]}
    shared = set(filter(_is_shared_norm, graph.nodes))
    joins = {node: join for node in graph.nodes if (join := _end_of_bypass(node))}
    for node in sorted(shared.union(*paths, joins)):
        if node.target is strides.channels_last:
            node.target = _channels_last
            continue
        input = keywords(node)["input"]
        _become_linked(node, input in offering, node in offering or node in shared, node in joins)
        if node in joins:
            links = _pass_on_input(node, input, joins[node])
            offering.update([links] if node in offering else [])
            node = links
        if node in offering:
            continue
        result = insert_call(node.next, operator.getitem, node, 0)
        for user in [user for user in node.users if user is not result]:
            user.replace_input_with(node, result)
        if node in shared:
            alias = insert_call(node.next, operator.getitem, node, 1)
            _give_alias(_readers(result)[-1], result, alias)
