"""Makes a graph of Dynamo's into a function that needs Dynamo no more, and so can be traced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tileconv import _torch_internals as internals
from tileconv._compiler import effects, inventory, strides
from tileconv._compiler.nodes import (
    MUST_STAY,
    example,
    is_number,
    is_tensor,
)
from tileconv._compiler.rewrite import rewritten
from tileconv._freezing import chains, constants, folding
from tileconv._freezing.constants import CHANGES, VALUE
from tileconv._freezing.source import Source


def _own_placeholders(
    graph: fx.Graph, given: Sequence[Any], inputs: Sequence[Tensor], source: Source
) -> None:
    """The inputs come first. Sizes are asked of them, and all else is a constant."""
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    placeholders = graph.find_nodes(op="placeholder")
    ordered, sizes = {}, []
    for node, value in zip(placeholders, given, strict=True):
        if id(value) in positions:
            ordered[positions[id(value)]] = node
        elif isinstance(example(node), torch.SymInt):
            sizes.append(node)
        else:
            node.meta.update({VALUE: value, CHANGES: source.is_state(value)})
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [*map(ordered.get, sorted(ordered)), *(n for n in placeholders if VALUE in n.meta)]:
        first_call.prepend(node)
    axes = [(node, axis) for node in ordered.values() for axis in range(example(node).dim())]
    for size in sizes:
        if size.users:
            place = next(a for a in axes if str(example(a[0]).size(a[1])) == str(example(size)))
            with graph.inserting_before(first_call):
                asked = graph.call_method("size", place)
            asked.meta[internals.EXAMPLE_VALUE] = example(size)
            size.replace_all_uses_with(asked)
        graph.erase_node(size)


def _leave_sized_calls_to_torch(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if any(map(is_number, node.all_input_nodes)):
            node.meta[MUST_STAY] = "a trace of our operator would fix the sizes among its arguments"


def _fold(graph: fx.Graph) -> None:
    constants.fold_constants(graph)
    folding.fold_layers(graph)
    constants.drop_unused(graph)


def _also_for_tensors(of_numbers: Callable[..., Any], of_tensors: Callable[..., Any]) -> Any:
    """torch.jit.trace has sizes as tensors."""

    def on_sizes(*sizes: Any) -> Any:
        if not any(isinstance(size, Tensor) for size in sizes):
            return of_numbers(*sizes)
        return of_tensors(*(s if isinstance(s, Tensor) else torch.full((), s) for s in sizes))

    return on_sizes


_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_int: Tensor.long,
    torch.sym_float: Tensor.double,
    math.ceil: lambda size: size.ceil().long(),
    math.floor: lambda size: size.floor().long(),
    math.trunc: Tensor.long,
}
_TRACEABLE = strides.TRACEABLE | {f: _also_for_tensors(f, g) for f, g in _ON_TENSORS.items()}


def _make_traceable(graph: fx.Graph) -> None:
    """A trace can't hold an autograd function."""
    for node in graph.nodes:
        if node.target is strides.with_dense_gradient:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.op == "call_function":
            node.target = _TRACEABLE.get(node.target, node.target)


class FrozenGraph:
    """It is called with the tensors among a model's inputs, and gives those that Dynamo wanted."""

    def __init__(
        self, module: fx.GraphModule, given: Sequence[Any], inputs: Sequence[Tensor], source: Source
    ) -> None:
        def prepare(graph: fx.Graph) -> None:
            _own_placeholders(graph, given, inputs, source)
            _leave_sized_calls_to_torch(graph)

        self.operations: list[inventory.Operation] = []
        self._function = rewritten(module, source.algorithm, self._finish, prepare, _fold)
        source.state += [tensor for tensor in self._written if not source.is_state(tensor)]
        self.takes_sizes = internals.size_guard(self._fakes)

    def _finish(self, graph: fx.Graph) -> None:
        """It is shown the bodies of checkpoints first, and the whole graph last."""
        self.operations += inventory.operations_of(graph)
        placeholders = graph.find_nodes(op="placeholder")
        inputs = [node for node in placeholders if VALUE not in node.meta]
        owners = effects.owners(graph)
        written = constants.changed_memory(graph, owners)
        self._written = [node.meta[VALUE] for node in written if VALUE in node.meta]
        self.writes_inputs = not written.isdisjoint(inputs)
        self.sets_grad_mode = any(map(internals.sets_grad_mode, graph.nodes))
        outputs, reached = internals.leaves(graph.output_node().args), _users_of(inputs, graph)
        self.returns_sizes = not all(map(is_tensor, outputs))
        self.follows_inputs = [node in reached for node in outputs]
        self.is_constant = [constants.is_constant(owners.get(node)) for node in outputs]
        self.constants = [node.meta.pop(VALUE) for node in placeholders if VALUE in node.meta]
        self._fakes = list(map(example, inputs))
        _make_traceable(graph)
        self._quick_function = chains.with_chains(graph)

    def share_constants(self, other: "FrozenGraph", source: Source) -> None:
        """Graphs for other sizes mostly have the same weights, and so can share the packed ones."""
        for position, (own, theirs) in enumerate(
            zip(self.constants, other.constants, strict=False)
        ):
            if _are_equal(own, theirs) and not any(map(source.is_state, (own, theirs))):
                self.constants[position] = theirs

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        is_plain = all(type(input) is Tensor for input in inputs) and not torch.jit.is_tracing()
        function = (is_plain and self._quick_function) or self._function
        if not self.sets_grad_mode:
            return function(*inputs, *self.constants)
        with torch.no_grad():  # The graph leaves the mode as it was when it was captured.
            return function(*inputs, *self.constants)


def _users_of(inputs: list[fx.Node], graph: fx.Graph) -> set[fx.Node]:
    reached = set(inputs)
    for node in graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def _are_equal(first: Any, second: Any) -> bool:
    def form(tensor: Tensor) -> Any:
        return tensor.dtype, tensor.device, tensor.shape, tensor.stride()

    plain = all(type(t) is Tensor and t.layout == torch.strided for t in (first, second))
    return plain and form(first) == form(second) and torch.equal(first, second)
