"""Captures one kind of call of a model for `freeze`: for all sizes, if the model allows that."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module

from tileconv import _torch_internals as internals
from tileconv._compiler.capture import describe_break, new_entry
from tileconv._freezing.graph import FrozenGraph

# A first call may fill a cache, and the next two must then be alike.
_MOST_CALLS = 3
_PLAIN_VALUES = type(None), bool, int, float, complex, str, torch.dtype, torch.device

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Uncapturable(Exception):
    """Its text tells the user why."""


@dataclass
class CapturedCall:
    graph: FrozenGraph
    structure: Any
    # The leaves of the result: these values, but at some places a graph's output or an input.
    leaves: list[Any]
    from_outputs: dict[int, int]
    from_inputs: dict[int, int]

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        outputs, leaves = self.graph(inputs), self.leaves.copy()
        for place, source in self.from_outputs.items():
            output = outputs[source]  # The caller may change it.
            leaves[place] = output.clone() if self.graph.is_constant[source] else output
        for place, source in self.from_inputs.items():
            leaves[place] = inputs[source]
        return internals.FREEZE.unflatten(leaves, self.structure)


def _call(model: Module, tensors: list[Tensor], arguments: Arguments) -> Any:
    for tensor in tensors:
        tensor.detach()  # Dynamo leaves out an input that nothing reads.
    return model(*arguments[0], **arguments[1])


class _Recorder:
    """Dynamo's backend, which notes what each call of the model ran."""

    def __init__(self, inputs: list[Tensor], algorithm: str) -> None:
        self._inputs, self._algorithm = inputs, algorithm
        self._graphs: list[FrozenGraph] = []
        self.runs: list[tuple[FrozenGraph, list[Any]]] = []  # With where its other tensors lay.
        self._kept: list[Tensor] = []  # Or new tensors could lie where these did.
        self.outputs: Sequence[Any] = ()

    def __call__(self, module: fx.GraphModule, given: list[Any]) -> Callable[..., Any]:
        number = len(self._graphs)
        self._graphs.append(FrozenGraph(module, given, self._inputs, self._algorithm))

        def run(*arguments: Any) -> Any:
            graph = self._graphs[number]
            plain = [t for t in arguments if type(t) is Tensor and t.layout == torch.strided]
            self.runs.append((graph, [tensor.data_ptr() for tensor in plain]))
            self._kept += plain
            state = [tensor.clone() for tensor in graph.state]
            self.outputs = graph(self._inputs)
            for tensor, before in zip(graph.state, state, strict=True):
                tensor.copy_(before)
            return self.outputs

        return run

    def has_settled(self) -> bool:
        return len(self.runs) > 1 and self.runs[-1] == self.runs[-2]

    def forget(self) -> None:
        """Dynamo keeps every backend for good."""
        vars(self).clear()


def _places(leaves: list[Any], sources: Sequence[Any]) -> dict[int, int]:
    numbers = {id(source): n for n, source in enumerate(sources) if isinstance(source, Tensor)}
    return {place: numbers[id(leaf)] for place, leaf in enumerate(leaves) if id(leaf) in numbers}


def _run_until_settled(
    model: Module, inputs: list[Tensor], arguments: Arguments, algorithm: str
) -> tuple[FrozenGraph, Sequence[Any], Any]:
    """The last graph, its outputs, and what the model returned."""
    recorder, function = _Recorder(inputs, algorithm), new_entry()
    entry = torch.compile(function, backend=recorder, fullgraph=True, dynamic=False)
    try:
        for _ in range(_MOST_CALLS):
            result = entry(_call, (model, inputs, arguments), {})
            if recorder.has_settled():
                return recorder.runs[-1][0], recorder.outputs, result
    except internals.capture_error() as error:
        raise _Uncapturable(describe_break(str(error), internals.error_stack(error))) from error
    finally:
        internals.FREEZE.forget_code(function.__code__)
        recorder.forget()
    raise _Uncapturable(
        "each call changes what the next one does, through a counter, a list or a tensor that it "
        "keeps in an attribute"
    )


def _capture(model: Module, arguments: Arguments, algorithm: str, any_size: bool) -> CapturedCall:
    arguments = internals.map_tensors(lambda tensor: tensor.detach().clone(), arguments)
    inputs = [leaf for leaf in internals.leaves(arguments) if isinstance(leaf, Tensor)]
    for tensor in inputs if any_size else ():
        internals.FREEZE.mark_dynamic(tensor, list(range(tensor.dim())))
    graph, outputs, result = _run_until_settled(model, inputs, arguments, algorithm)
    if graph.returns_sizes and any_size:
        raise _Uncapturable("it returns a size")
    if graph.returns_sizes:
        raise _Uncapturable("it returns a Python number that depends on a tensor's values")
    leaves, structure = internals.FREEZE.flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *_PLAIN_VALUES)):
            raise _Uncapturable(
                f"it returns a {type(leaf).__name__}, which is no tensor, tuple, list or dict. "
                "torch.export.register_dataclass makes a dataclass known"
            )
    from_outputs, from_inputs = _places(leaves, outputs), _places(leaves, inputs)
    if any(f and n not in from_outputs.values() for n, f in enumerate(graph.follows_inputs)):
        warnings.warn(
            f"This {type(model).__name__}, or a hook on it, stores a tensor that it does not "
            "return. The frozen model will not do that.",
            stacklevel=2,
        )
    kept = [None if n in from_outputs or n in from_inputs else x for n, x in enumerate(leaves)]
    return CapturedCall(graph, structure, kept, from_outputs, from_inputs)


def capture_call(model: Module, arguments: Arguments, algorithm: str) -> CapturedCall:
    """The tensors among the arguments are dense."""
    internals.FREEZE.require()
    reason: object = internals.why_dynamo_is_off()
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        for any_size in () if reason else (True, False):
            try:
                with internals.settings_for_freezing():
                    return _capture(model, arguments, algorithm, any_size)
            except _Uncapturable as error:
                reason = error
        # If the inputs are to blame, the model's own error says more.
        inputs, keywords = internals.map_tensors(torch.clone, arguments)
        model(*inputs, **keywords)
    raise RuntimeError(
        f"tileconv.freeze can't capture this {type(model).__name__} as one graph: {reason}. "
        "Freeze its parts, or use tileconv.compile, which runs any model."
    ) from getattr(reason, "__cause__", None)
