"""What `compile` makes of a model, in words."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tileconv import _torch_internals as internals
from tileconv._compiler import inventory
from tileconv._compiler.capture import Capture, has_lazy_layers
from tileconv._compiler.inventory import Inventory, ListingBackend, ListingMode, Operation
from tileconv._compiler.model import check_model, compiled_forward, uncompile
from tileconv._freezing.module import Frozen

_MOST_BREAKS = 5


def _copy_of(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    if isinstance(tensor, Parameter):
        return Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_().clone() if tensor.requires_grad else copy


@contextmanager
def _borrowed(model: Module) -> Iterator[None]:
    """The model itself runs, since hooks may know its layers, but on copies of its tensors."""
    tables = [table for m in model.modules() for table in (vars(m), *internals.tensor_tables(m))]
    originals = [dict(table) for table in tables]
    copies = {tensor: _copy_of(tensor) for tensor in (*model.parameters(), *model.buffers())}
    try:
        for module in model.modules():
            uncompile(module)
            for table in internals.tensor_tables(module):
                table.update({name: copies.get(tensor) for name, tensor in table.items()})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


@contextmanager
def _same_random_state(model: Module) -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _take_inventory(model: Module, arguments: Any) -> Inventory:
    compiled = compiled_forward(model)
    backend = ListingBackend(compiled.algorithm if compiled else "auto")
    capture = Capture(backend, ListingMode, dynamic=False)
    found = inventory.current.inventory = Inventory()
    with _same_random_state(model), _borrowed(model):
        forward = model.forward
        vars(model)["forward"] = lambda *inputs, **keys: capture.run(model, forward, inputs, keys)
        inputs, keywords = internals.map_tensors(_copy_of, arguments)
        model(*inputs, **keywords)
    found.breaks[:0] = filter(None, [capture.why_uncaptured(), *capture.breaks.values()])
    return found


def _counted(operations: Iterable[Operation]) -> list[str]:
    counts = Counter(operation.words for operation in operations)
    return [f"{count} × {words}" for words, count in counts.most_common()]


def _share(operations: list[Operation], measure: str) -> str:
    total = sum(getattr(operation, measure) for operation in operations)
    ours = sum(getattr(operation, measure) for operation in operations if operation.is_ours)
    return f"{100 * ours // total}%" if total else "none"


def _section(heading: str, lines: list[str]) -> list[str]:
    return [f"{heading}:", *(f"  {line}" for line in lines)] if lines else [f"{heading}: nothing."]


def _in_words(name: str, found: Inventory) -> str:
    operations = found.operations
    ours = [operation for operation in operations if operation.is_ours]
    left: dict[str, list[Operation]] = defaultdict(list)
    for operation in operations:
        if not operation.is_ours:
            left[operation.why_left].append(operation)
    graphs = "one graph" if found.graphs == 1 else f"{found.graphs} graphs"
    lines = [
        f"{name} runs as {graphs}{', and code outside graphs' if found.breaks else ''}.",
        f"tileconv does {_share(operations, 'multiply_adds')} of its multiply-adds, and computes "
        f"{_share(operations, 'values')} of its values.",
        *_section("Fused", _counted(o for o in ours if " + " in o.words)),
        *_section("Ours, on their own", _counted(o for o in ours if " + " not in o.words)),
        *_section("Left to torch", [f"{', '.join(_counted(o))}: {why}" for why, o in left.items()]),
    ]
    if breaks := list(dict.fromkeys(found.breaks)):
        more = [f"and {len(breaks) - _MOST_BREAKS} more"] if breaks[_MOST_BREAKS:] else []
        lines += _section("The graph broke at", breaks[:_MOST_BREAKS] + more)
    unsteady = ", ".join(_counted(o for o in operations if o.depends_on_threads))
    lines.append(f"Known to depend on the number of threads: {unsteady or 'nothing'}.")
    return "\n".join(lines)


def report(model: Module, /, *inputs: Any, **keywords: Any) -> str:
    """Says what `compile` makes of `model(*inputs, **keywords)`, whether or not it is compiled.

    For a frozen model, it says what `freeze` has made.

    It runs one forward pass, and leaves the model, the inputs and the random state as they were.
    The text is for people, and its form may change.
    """
    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must not be scripted, but got a scripted {model.original_name}")
    if isinstance(model, Frozen):
        with torch.no_grad():
            call, _, _ = model.graphs.look_up((inputs, keywords))
        return _in_words(f"A frozen {model.extra_repr()}", Inventory(call.graph.operations, 1))
    if has_lazy_layers(model):
        raise ValueError("model has lazy layers without weights: call it once first")
    return _in_words(type(model).__name__, _take_inventory(model, (inputs, keywords)))
