"""The examples of a graph tell the passes what eager code would do. Here they are checked."""

import torch
from torch import Tensor, fx

from tileconv import _torch_internals as internals
from tileconv._compiler import effects
from tileconv._compiler.effects import Kind, kind_of
from tileconv._compiler.nodes import (
    CHANNELS_LAST,
    argument,
    evaluate,
    example,
    first_operand,
    is_cpu_float,
    is_ordinary,
    name_of,
    names,
)

_RESHAPING_IN_PLACE = names(
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ as_strided_ resize_ resize_as_ set_"
)


def _has_usual_layout(tensor: Tensor) -> bool:
    other = CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=other)


def _real_layout(node: fx.Node, fake: Tensor) -> torch.memory_format | None:
    """That of torch's CPU kernel, for the operations whose fakes may have another."""
    name, input = name_of(node), example(first_operand(node))
    if (
        (name == "batch_norm" and not _has_usual_layout(fake))
        or (name == "max_pool1d" and not example(node).requires_grad)
        or (name == "pow" and not isinstance(input, Tensor))
    ):
        return torch.contiguous_format
    if (
        (name == "pad" and argument(node, 2, "mode") in ("reflect", "replicate"))
        or (name == "interpolate" and "nearest" in argument(node, 3, "mode", "nearest"))
        or (name == "roll" and argument(node, 2, "dims") not in (None, (), []))
    ):
        return internals.suggested_layout(input)
    return None


def _correct_strides(graph: fx.Graph) -> None:
    changed: set[fx.Node] = set()
    for node in graph.nodes:
        before = after = example(node)
        kind = kind_of(node)
        if changed.intersection(node.all_input_nodes) and kind not in (Kind.OPAQUE, Kind.NUMBER):
            after = evaluate(node, example)
        if is_cpu_float(node) and (layout := _real_layout(node, after)) is not None:
            after = after.contiguous(memory_format=layout)
        if is_ordinary(node) and after.dtype != before.dtype:
            raise RuntimeError("autocast changes inside the graph")
        if after is before or (kind is Kind.FRESH and str(after.stride()) == str(before.stride())):
            continue
        node.meta[internals.EXAMPLE_VALUE] = after
        changed.add(node)


def _changes_a_result_unseen(graph: fx.Graph) -> bool:
    """Such a write reaches what autograd has saved, and we save other tensors than eager code."""
    uses = [first_operand(node) for node in graph.nodes if internals.reads_or_sets_data(node)]
    if not uses:
        return False
    owners = effects.owners(graph)
    changed = effects.written_memory(graph, owners).intersection(map(owners.get, uses))
    return any(owner.op != "placeholder" for owner in changed)


def why_untrusted(graph: fx.Graph) -> str | None:
    """Corrects what it can. If it returns a reason, the graph must not be rewritten."""
    if any(name_of(node) in _RESHAPING_IN_PLACE for node in graph.nodes):
        return "its graph reshapes a tensor in place"  # An example shows it as it was last.
    if any(map(internals.belongs_to_torch_func, graph.nodes)):
        return "its graph uses torch.func"
    if _changes_a_result_unseen(graph):
        return "its graph changes a result through `.data`"
    try:
        with internals.as_dynamo_runs_fakes():
            _correct_strides(graph)
    except RuntimeError:
        return "the strides in its graph can't be foretold"
    return None
