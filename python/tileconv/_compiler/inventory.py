"""Lists the operations that a call runs, in graphs and outside them, for `report`."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from tileconv import _torch_internals as internals
from tileconv._compiler import effects, nodes, strides
from tileconv._compiler.backend import Backend
from tileconv._compiler.capture import describe_break
from tileconv._compiler.effects import Kind
from tileconv._compiler.nodes import names
from tileconv._compiler.rewrite import rewritten
from tileconv._compiler.uncaptured import OurConvolutions

# torch's CPU kernels that share out a sum by thread, or that compute the end of each thread's share
# with a scalar function that rounds otherwise than the vector one. Forward or backward.
_DEPENDS_ON_THREADS = {
    *names("sum mean var std var_mean std_mean mse_loss l1_loss softmax"),
    *names("sigmoid silu gelu elu selu celu mish softplus glu"),
    *names("linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention"),
    *names("multi_head_attention_forward batch_norm instance_norm group_norm layer_norm"),
    "interpolate (bilinear)",  # Its kernel is chosen by the number of threads.
    *nodes.CONVOLUTION_NAMES,
}
_BROADCASTING = {"add", "sub", "mul", "div", "truediv", "addcmul", "where", "expand", "expand_as"}
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "linear": 0, "addmm": 1, "baddbmm": 1}  # Left factor.
_NO_WORK = names("view view_as reshape reshape_as flatten unflatten t contiguous getitem get")


@dataclass
class Operation:
    words: str
    is_ours: bool
    values: int
    multiply_adds: int = 0
    why_left: str = ""
    depends_on_threads: bool = False


@dataclass
class Inventory:
    operations: list[Operation] = field(default_factory=list)
    graphs: int = 0
    breaks: list[str] = field(default_factory=list)
    in_graph: bool = False


class _Current(threading.local):
    inventory: Inventory


current = _Current()


def _size(value: Any) -> int:
    tensors = [leaf for leaf in internals.leaves(value) if isinstance(leaf, Tensor)]
    return sum(
        math.prod(internals.hint(n) or 0 for n in t.shape) for t in tensors if not t.is_nested
    )


def _convolution_work(input: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> int:
    return _size(input if transposed else result) * _size(weight[:1])


def _multiply_adds(name: str, tensors: list[Tensor], result: Any) -> int:
    if name in nodes.CONVOLUTION_NAMES:
        return _convolution_work(tensors[0], tensors[1], result, "transpose" in name)
    if name in _PRODUCTS:
        return _size(result) * (internals.hint(tensors[_PRODUCTS[name]].shape[-1]) or 0)
    if name == "scaled_dot_product_attention":
        return (_size(tensors[0]) + _size(result)) * (internals.hint(tensors[1].shape[-2]) or 0)
    return 0


def _with_mode(name: str, arguments: Any) -> str:
    modes = [leaf for leaf in internals.leaves(arguments) if isinstance(leaf, str)]
    return f"{name} ({modes[0]})" if name == "interpolate" and modes else name


def _of_torch(name: str, tensors: list[Tensor], result: Any, why: str) -> Operation:
    values = _size(result)
    summed = name in _BROADCASTING and any(t.requires_grad and _size(t) < values for t in tensors)
    on_cpu = any(tensor.is_cpu for tensor in tensors)
    return Operation(
        f"{name} (broadcast)" if summed else name,
        is_ours=False,
        values=values,
        multiply_adds=_multiply_adds(name, tensors, result),
        why_left=why,
        depends_on_threads=on_cpu and (summed or name in _DEPENDS_ON_THREADS),
    )


def _as_ours(convolution: Operation) -> Operation:
    return Operation("convolution", True, convolution.values, convolution.multiply_adds)


def _of_ours(node: fx.Node) -> Operation:
    parts, result = node.meta[nodes.PARTS], nodes.example(node)
    input = nodes.example(node.kwargs["input"])
    operation = Operation(" + ".join(parts), True, (len(parts) - 1) * _size(input) + _size(result))
    if node.target in nodes.CONVOLUTIONS:
        weight = nodes.example(node.kwargs.get("conv_weight", node.kwargs["weight"]))
        transposed = bool(node.kwargs.get("transposed"))
        operation.multiply_adds = _convolution_work(input, weight, result, transposed)
        if node.target is nodes.FROZEN_EXPANSION:
            operation.multiply_adds += _size(input) * len(weight)
    elif node.target in (nodes.LINEAR, nodes.FROZEN_LINEAR):
        operation.multiply_adds = _multiply_adds("linear", [input], result)
    return operation


def operations_of(graph: fx.Graph) -> Iterator[Operation]:
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method") or not _size(nodes.example(node)):
            continue
        name = effects.plain_name(node) or getattr(node.target, "__name__", str(node.target))
        name = _with_mode(name, (node.args, node.kwargs))
        if node.target in nodes.OURS:
            yield _of_ours(node)
        elif node.target not in (
            strides.channels_last,
            strides.in_order,
            strides.with_dense_gradient,
        ):
            inputs = filter(nodes.is_tensor, nodes.operands(node))
            why = node.meta.get(nodes.WHY_LEFT, "tileconv has no kernel for it")
            operation = _of_torch(name, list(map(nodes.example, inputs)), nodes.example(node), why)
            if name in nodes.CONVOLUTION_NAMES and node.meta.get(nodes.TAKEN_AS_IT_COMES):
                operation = _as_ours(operation)
            is_view = name in _NO_WORK or effects.kind_of(node) is Kind.VIEW
            is_counter = not operation.depends_on_threads and operation.values == 1
            if operation.depends_on_threads or not (is_view or is_counter):
                yield operation


@dataclass(frozen=True)
class ListingBackend(Backend):
    """Its graphs add themselves to the current inventory each time that they run."""

    def __call__(self, module: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        graphs: list[fx.Graph] = []
        run = rewritten(module, self.algorithm, graphs.append)
        operations = [operation for graph in graphs for operation in operations_of(graph)]
        ending = internals.break_reason(module)

        def run_and_list(*inputs: Any) -> Any:
            inventory = current.inventory
            inventory.graphs += 1
            inventory.operations += operations
            inventory.breaks += [describe_break(*ending)] if ending else []
            inventory.in_graph = True
            try:
                return run(*inputs)
            finally:
                inventory.in_graph = False

        return run_and_list


class ListingMode(OurConvolutions):
    def call(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        chosen = self.choose(function, arguments, keywords)
        result = chosen(*arguments, **keywords)
        if current.inventory.in_graph or not isinstance(result, Tensor) or result.numel() == 1:
            return result
        name = _with_mode(getattr(function, "__name__", "").strip("_"), (arguments, keywords))
        tensors = [t for t in internals.leaves((arguments, keywords)) if isinstance(t, Tensor)]
        operation = _of_torch(name, tensors, result, "it is in no graph")
        if function is torch.ops.tileconv.convolution:
            work = _convolution_work(tensors[0], tensors[1], result, arguments[6])
            operation = Operation("convolution", True, operation.values, work)
        elif chosen is not function:
            operation = _as_ours(operation)
        if name not in _NO_WORK:
            current.inventory.operations.append(operation)
        return result
