"""`freeze`, and the module that it returns: which captured graph serves which call."""

import copy
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from tileconv import _torch_internals as internals
from tileconv._compiler.capture import has_lazy_layers
from tileconv._compiler.model import check_model, uncompile
from tileconv._convolution.algorithm import checked
from tileconv._freezing.capture import Arguments, CapturedCall, capture_call

MOST_GRAPHS = 8
_MOST_REMEMBERED_SIZES = 256
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_capturing = threading.RLock()  # Some of torch's settings for it belong to the whole process.


def _is_channels_last(tensor: Tensor) -> bool:
    layout = _CHANNELS_LAST.get(tensor.dim())
    return not tensor.is_contiguous() and bool(
        layout and tensor.is_contiguous(memory_format=layout)
    )


def _checked_input(tensor: Tensor) -> Tensor:
    """Graphs know two layouts, so any other is copied."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"a frozen model takes dense tensors, but got one of {tensor.layout}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"a frozen model has no gradients, but its input of size {tuple(tensor.shape)} "
            "requires one: detach it, call under torch.no_grad(), or use the original model"
        )
    return tensor if tensor.is_contiguous() or _is_channels_last(tensor) else tensor.contiguous()


def _kind_of(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        autocast = torch.is_autocast_enabled(device := leaf.device.type)
        cast = autocast and torch.get_autocast_dtype(device)
        return leaf.dtype, leaf.device, leaf.dim(), leaf.is_contiguous(), cast
    if not isinstance(leaf, Hashable):
        raise TypeError(
            "a frozen model takes tensors, plain values, and tuples, lists and dicts of them, but "
            f"got a {type(leaf).__name__}"
        )
    return type(leaf), leaf


class Graphs:
    """Both tables are replaced or extended in one step, so a warm call takes no lock."""

    def __init__(self, model: Module, algorithm: str) -> None:
        self.model, self.algorithm = model, algorithm
        self.forget()

    def forget(self) -> None:
        self.captured: list[
            tuple[Hashable, CapturedCall]
        ] = []  # By kind of call, the latest first.
        self._by_sizes: dict[Hashable, CapturedCall] = {}

    def run(self, arguments: Arguments) -> Any:
        call, given, inputs = self.look_up(arguments)
        result = call(inputs)
        if call.graph.writes_inputs:
            for tensor, used in zip(given, inputs, strict=True):
                if used is not tensor:
                    tensor.copy_(used)
        return result

    def look_up(self, arguments: Arguments) -> tuple[CapturedCall, list[Tensor], list[Tensor]]:
        """Also the tensors among the arguments: as they are, and as the graph takes them."""
        leaves, structure = internals.FREEZE.flatten(arguments)
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        leaves = [_checked_input(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        kind = structure, tuple(map(_kind_of, leaves))
        if torch.jit.is_tracing() or any(map(internals.is_fake, inputs)):
            return self._for_tracer(kind, inputs), given, inputs
        key = kind, tuple(tensor.shape for tensor in inputs)
        if (call := self._by_sizes.get(key)) is None:
            call = self._fitting(kind, inputs) or self._captured(
                kind, inputs, internals.FREEZE.unflatten(leaves, structure)
            )
            if len(self._by_sizes) >= _MOST_REMEMBERED_SIZES:
                self._by_sizes = {}
            self._by_sizes[key] = call
        return call, given, inputs

    def _fitting(self, kind: Hashable, inputs: list[Tensor]) -> CapturedCall | None:
        # Unlike `shape`, this gives torch.jit.trace nothing to record.
        sizes = [size for tensor in inputs for size in torch.ops.aten.sym_size.default(tensor)]
        calls = (call for its_kind, call in self.captured if its_kind == kind)
        return next((call for call in calls if call.graph.takes_sizes(sizes)), None)

    def _for_tracer(self, kind: Hashable, inputs: list[Tensor]) -> CapturedCall:
        if call := self._fitting(kind, inputs):
            return call
        raise RuntimeError(
            "this frozen model has no graph for these inputs, and can't capture one while it is "
            "traced or exported: call it with them once before"
        )

    def _captured(self, kind: Hashable, inputs: list[Tensor], arguments: Arguments) -> CapturedCall:
        with _capturing:
            if call := self._fitting(kind, inputs):  # Another thread was first.
                return call
            call = capture_call(self.model, arguments, self.algorithm)
            for _, other in self.captured:
                call.graph.share_constants(other.graph)
            if len(self.captured) == MOST_GRAPHS:
                self._by_sizes = {}
                warnings.warn(
                    f"This frozen {type(self.model).__name__} keeps only {MOST_GRAPHS} graphs, and "
                    "each new one takes seconds. Pass numbers that change as tensors.",
                    stacklevel=2,
                )
            self.captured = [(kind, call), *self.captured[: MOST_GRAPHS - 1]]
            return call


class Frozen(Module):
    """Pickles name this class and its two arguments.

    The model is no submodule, so that a trace or an export holds the folded weights alone.
    """

    def __init__(self, model: Module, algorithm: str) -> None:
        super().__init__()
        self.training = False
        graphs = self.graphs = Graphs(model, algorithm)

        @functools.wraps(model.forward, updated=())  # torch.export reads the signature.
        def forward(*inputs: Any, **keywords: Any) -> Any:
            return graphs.run((inputs, keywords))

        vars(self)["forward"] = torch.compiler.disable(forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.graphs.model, self.graphs.algorithm)

    def extra_repr(self) -> str:
        return type(self.graphs.model).__name__

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode, also as the backbone of a model that is trained."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `double` and the like."""
        model = self.graphs.model

        def forms() -> list[Any]:
            return [(t.dtype, t.device) for t in (*model.parameters(), *model.buffers())]

        before = forms()
        model._apply(fn)
        if forms() != before:
            self.graphs.forget()
        return self


def _private_copy(model: Module) -> Module:
    # `deepcopy` refuses a computed tensor, such as the one that the old `weight_norm` keeps.
    values = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    with torch.inference_mode(False):
        own = copy.deepcopy(model, memo)
    for module in own.modules():
        uncompile(module)
    own.eval()
    return own.requires_grad_(False)


def freeze(model: Module, *example_inputs: Any, algorithm: str = "auto") -> Module:
    """Returns a new module that computes what `model` does in eval mode, for inference.

    Norms are folded into the weights, which are packed once. `model` stays as it is, and later
    changes to it don't reach the result. That takes other sizes than the example's too, and can be
    saved with torch.jit.trace or torch.export.
    """
    check_model(model)
    checked(algorithm)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must not be scripted, but got a scripted {model.original_name}")
    if has_lazy_layers(model):
        raise ValueError("model has lazy layers without weights: call it once first")
    frozen = Frozen(
        _private_copy(model.graphs.model if isinstance(model, Frozen) else model), algorithm
    )
    if example_inputs:
        with torch.no_grad():
            frozen.graphs.look_up((example_inputs, {}))
    return frozen
