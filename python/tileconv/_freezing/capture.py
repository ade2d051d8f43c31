"""Captures one kind of call of a model: for all sizes, if the model allows that."""

import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from tileconv import _torch_internals as internals
from tileconv._compiler.capture import describe_break, new_entry
from tileconv._freezing.graph import FrozenGraph
from tileconv._freezing.source import Source, storage_of

# A first call may fill a cache, and the next two must then be alike.
_MOST_CALLS = 3
PLAIN_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.memory_format),
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Uncapturable(Exception):
    """Its text tells the user why."""


class _ReachesOriginal(Uncapturable):
    """Not even eager code may run then: it would change the user's model."""


@dataclass
class CapturedCall:
    graph: FrozenGraph
    structure: Any
    # The leaves of the result: these values, but at some places a graph's output or an input.
    leaves: list[Any]
    from_outputs: dict[int, int]
    from_inputs: dict[int, int]
    # Where the batch is 1: a call for larger ones that gives the same result, if there is one.
    for_any_batch: "CapturedCall | None" = None

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        outputs, leaves = self.graph(inputs), self.leaves.copy()
        for place, source in self.from_outputs.items():
            output = outputs[source]  # The caller may change it.
            leaves[place] = output.clone() if self.graph.is_constant[source] else output
        for place, source in self.from_inputs.items():
            leaves[place] = inputs[source]
        return internals.FREEZE.unflatten(leaves, self.structure)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(tree) if isinstance(leaf, Tensor)]


def _call(model: torch.nn.Module, tensors: list[Tensor], arguments: Arguments) -> Any:
    for tensor in tensors:
        tensor.detach()  # Dynamo leaves out an input that nothing reads.
    return model(*arguments[0], **arguments[1])


@dataclass
class _Run:
    """One call of the model. It keeps its tensors, so that no later one can lie where they do."""

    inputs: list[Tensor]
    graph: FrozenGraph | None = None
    others: list[Tensor] = field(default_factory=list)  # What the graph read beside the inputs.
    outputs: Sequence[Any] = ()

    def repeats(self, earlier: "_Run") -> bool:
        """Dynamo makes a new tensor of a NumPy number in each call, and that is no state."""
        passed_on = set(map(storage_of, tensors_in([earlier.inputs, earlier.outputs])))
        return self.graph is earlier.graph and all(
            now is before or (storage_of(now) not in passed_on and torch.equal(now, before))
            for now, before in zip(self.others, earlier.others, strict=True)
        )


class _Recorder:
    """Dynamo's backend, which notes what each call of the model ran."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._graphs: list[FrozenGraph] = []
        self.runs: list[_Run] = []

    def __call__(self, module: fx.GraphModule, given: list[Any]) -> Callable[..., Any]:
        reaches_original = any(map(self._source.is_of_original, given))
        number = len(self._graphs)
        self._graphs.append(FrozenGraph(module, given, self.runs[-1].inputs, self._source))

        def run_graph(*arguments: Any) -> Any:
            if reaches_original:
                raise _ReachesOriginal(
                    "its copy still reaches the model itself, through a function that was set as "
                    "its forward or as a hook"
                )
            run, graph = self.runs[-1], self._graphs[number]
            inputs = set(map(id, run.inputs))
            run.graph, run.others = graph, [t for t in tensors_in(arguments) if id(t) not in inputs]
            with self._source.unchanged():
                run.outputs = graph(run.inputs)
            return run.outputs

        return run_graph

    def forget(self) -> None:
        """Dynamo keeps every backend for good."""
        vars(self).clear()


def _fresh(arguments: Arguments) -> Arguments:
    return internals.map_tensors(lambda tensor: tensor.detach().clone(), arguments)


def _run_until_settled(source: Source, given: Arguments, any_size: bool) -> tuple[_Run, Any]:
    """The last run, and what the model returned."""
    recorder, function = _Recorder(source), new_entry()
    entry = torch.compile(function, backend=recorder, fullgraph=True, dynamic=False)
    try:
        for _ in range(_MOST_CALLS):
            arguments = _fresh(given)
            run = _Run(tensors_in(arguments))
            for tensor in run.inputs if any_size else ():
                internals.FREEZE.mark_dynamic(tensor, list(range(tensor.dim())))
            recorder.runs.append(run)
            with internals.settings_for_freezing():
                result = entry(_call, (source.model, run.inputs, arguments), {})
            if run.graph and len(recorder.runs) > 1 and run.repeats(recorder.runs[-2]):
                return run, result
    except internals.capture_error() as error:
        raise Uncapturable(describe_break(str(error), internals.error_stack(error))) from error
    finally:
        internals.FREEZE.forget_code(function.__code__)
        recorder.forget()
    raise Uncapturable(
        "each call changes what the next one does, through a counter, a list or a tensor that it "
        "keeps in an attribute"
    )


def _places(leaves: list[Any], sources: Sequence[Any]) -> dict[int, int]:
    numbers = {id(source): n for n, source in enumerate(sources) if isinstance(source, Tensor)}
    return {place: numbers[id(leaf)] for place, leaf in enumerate(leaves) if id(leaf) in numbers}


def capture_once(source: Source, arguments: Arguments, any_size: bool = True) -> CapturedCall:
    run, result = _run_until_settled(source, arguments, any_size)
    assert run.graph is not None
    if run.graph.returns_sizes:
        raise Uncapturable("it returns a Python number that depends on a tensor")
    leaves, structure = internals.FREEZE.flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *PLAIN_VALUES)):
            raise Uncapturable(
                f"it returns a {type(leaf).__name__}, which is no tensor, tuple, list or dict. "
                "torch.export.register_dataclass makes a dataclass known"
            )
    from_outputs, from_inputs = _places(leaves, run.outputs), _places(leaves, run.inputs)
    if any(f and n not in from_outputs.values() for n, f in enumerate(run.graph.follows_inputs)):
        warnings.warn(
            f"This {source.name}, or a hook on it, stores a tensor that it does not return. The "
            "frozen model will not do that.",
            stacklevel=2,
        )
    kept = [None if n in from_outputs or n in from_inputs else x for n, x in enumerate(leaves)]
    return CapturedCall(run.graph, structure, kept, from_outputs, from_inputs)


def capture_call(source: Source, arguments: Arguments) -> CapturedCall:
    """The tensors among the arguments are dense."""
    reason: object = internals.why_dynamo_is_off()
    for attempt, any_size in enumerate(() if reason else (True, True, False)):
        if attempt == 1:
            # It may set the model up. And if the inputs are to blame, its own error says more.
            inputs, keywords = _fresh(arguments)
            with source.unchanged():
                source.model(*inputs, **keywords)
        try:
            return capture_once(source, arguments, any_size)
        except Uncapturable as error:
            reason = error
        if isinstance(reason, _ReachesOriginal):
            break
    raise RuntimeError(
        f"tileconv.freeze can't capture this {source.name} as one graph: {reason}. "
        "Freeze its parts, or use tileconv.compile, which runs any model."
    ) from getattr(reason, "__cause__", None)
