"""Removes what would stand between two operations that could be fused."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from tileconv import _torch_internals as internals
from tileconv._compiler import effects
from tileconv._compiler.effects import Kind, kind_of
from tileconv._compiler.nodes import (
    ACTIVATIONS,
    OTHER_STRIDES,
    STAND_INS,
    all_examples,
    argument,
    become,
    example,
    first_operand,
    is_cpu_float,
    is_ordinary,
    name_of,
    names,
    operands,
    returns,
)

_ARITHMETIC = {name: getattr(torch, name) for name in names("add sub mul div")}
_OUT_OF_PLACE: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "truediv": operator.truediv,
    **{name: getattr(F, name) for name in (*ACTIVATIONS, "hardtanh")},
}


def _scales_a_sum_by_one(node: fx.Node, source: fx.Node) -> bool:
    """The result is a copy, but of a tensor that nothing else reads or has saved."""
    return (
        name_of(node) in ("mul", "truediv", "div")
        and node.args[1:] == (1,)
        and not node.kwargs
        and name_of(source) == "add"
        and kind_of(source) is Kind.FRESH
        and is_cpu_float(source)
        and len(source.users) == 1
        and not any(map(effects.disturbs, effects.between(source, node)))
    )


def drop_identities(graph: fx.Graph) -> None:
    for node in filter(internals.only_logs, list(graph.nodes)):
        graph.erase_node(node)
    owners = effects.owners(graph)
    for node in list(graph.nodes):
        source, name = first_operand(node), name_of(node)
        if not (name and is_ordinary(node) and is_ordinary(source)):
            continue
        returns_source = returns(node, source)
        if name == "contiguous" and not returns_source and node.op == "call_method":
            # With other strides it might return its operand, where eager code has a copy.
            layout = argument(node, 1, "memory_format", torch.contiguous_format)
            become(node, torch.clone, source, memory_format=layout)
            owners[node] = node
            continue
        if returns_source and (name == "contiguous" or name in effects.CASTS):
            if kind_of(owners[source]) is not Kind.FRESH:
                continue
            owners[source].meta[OTHER_STRIDES] = True  # Its users may rely on the example's.
        elif not (effects.is_idle_dropout(node) or _scales_a_sum_by_one(node, source)):
            continue
        if str(example(node).stride()) != str(example(source).stride()):
            continue
        source.meta[STAND_INS] = [*source.meta.get(STAND_INS, ()), *all_examples(node)]
        node.replace_all_uses_with(source)
        graph.erase_node(node)
        owners = {key: owners[source] if owner is node else owner for key, owner in owners.items()}


def _nobody_else_sees(target: fx.Node, node: fx.Node) -> bool:
    """Whether `target` is the only name of its memory when `node` writes it."""
    if kind_of(target) is not Kind.FRESH:
        return False
    earlier_users = [user for user in target.users if user < node]
    return all(kind_of(user) in (Kind.FRESH, Kind.NUMBER) for user in earlier_users) and not any(
        kind_of(other) is Kind.OPAQUE for other in effects.between(target, node)
    )


def make_out_of_place(graph: fx.Graph) -> None:
    for node in graph.nodes:
        name = effects.plain_name(node)
        if kind_of(node) is not Kind.IN_PLACE or name not in _OUT_OF_PLACE:
            continue
        if name in _ARITHMETIC and len(node.args) > 2:
            continue  # The place of `alpha` differs between the spellings.
        target = first_operand(node)
        # In place, the result has the target's type. Otherwise it would be promoted.
        same_type = all(example(input).dtype == example(target).dtype for input in operands(node))
        if not (is_cpu_float(target) and same_type and _nobody_else_sees(target, node)):
            continue
        for user in [user for user in target.users if user > node]:
            user.replace_input_with(target, node)
        node.meta[STAND_INS] = all_examples(target)
        arguments = node.args[: effects.position_of_inplace(node)]
        keywords = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        become(node, _OUT_OF_PLACE[name], *arguments, **keywords)
