"""Which captured graph serves which call."""

import operator
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tileconv import _torch_internals as internals
from tileconv._compiler.nodes import CHANNELS_LAST
from tileconv._freezing.capture import (
    PLAIN_VALUES,
    Arguments,
    CapturedCall,
    Uncapturable,
    capture_call,
    capture_once,
    tensors_in,
)
from tileconv._freezing.source import Source

MOST_GRAPHS = 8
_MOST_REMEMBERED_SIZES = 256
_capturing = threading.RLock()  # Some of torch's settings for it belong to the whole process.


def _is_channels_last(tensor: Tensor) -> bool:
    layout = CHANNELS_LAST.get(tensor.dim())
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


def _kind_of(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        autocast = torch.is_autocast_enabled(device := leaf.device.type)
        cast = autocast and torch.get_autocast_dtype(device)
        return leaf.dtype, leaf.device, leaf.dim(), leaf.is_contiguous(), cast
    if not isinstance(leaf, PLAIN_VALUES):
        raise TypeError(
            "a frozen model takes tensors, plain values, and tuples, lists and dicts of them, but "
            f"got a {type(leaf).__name__}"
        )
    return type(leaf), leaf


def _quick_key(arguments: Arguments) -> Hashable | None:
    """For the usual call, of plain CPU tensors alone. Flattening takes as long as a few layers."""
    inputs, keywords = arguments
    if keywords or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing():
        return None
    key = []
    for input in inputs:
        if type(input) is not Tensor or not input.is_cpu or input.requires_grad:
            return None
        if input.layout != torch.strided or input.is_nested:
            return None
        key.append((input.dtype, input.shape, input.stride()))
    return tuple(key)


def _sizes_of(tensor: Tensor) -> list[Any]:
    """Unlike `shape`, this gives torch.jit.trace nothing to record."""
    return torch.ops.aten.sym_size.default(tensor)


def _is_batch_of_one(inputs: list[Tensor]) -> bool:
    return bool(inputs) and inputs[0].dim() > 1 and _sizes_of(inputs[0])[0] == 1


def _doubled(tensor: Tensor) -> Tensor:
    if tensor.shape[:1] != (1,):
        return tensor
    twice = torch.cat([tensor, tensor])
    return twice.contiguous() if tensor.is_contiguous() else twice


class Graphs:
    """Both tables are replaced or extended in one step, so a warm call takes no lock."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.forget()

    def forget(self) -> None:
        self.captured: list[
            tuple[Hashable, CapturedCall]
        ] = []  # By kind of call, the latest first.
        self._by_sizes: dict[Hashable, CapturedCall] = {}

    def run(self, arguments: Arguments) -> Any:
        key = _quick_key(arguments)
        if (known := self._by_sizes.get(key)) is not None:
            return known(arguments[0])
        call, given, inputs = self.look_up(arguments)
        if key is not None and all(map(operator.is_, given, inputs)):
            self._remember(key, call)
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
        checked = {id(tensor): _checked_input(tensor) for tensor in given}  # One may come twice.
        leaves = [checked.get(id(leaf), leaf) for leaf in leaves]
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        kind = structure, tuple(map(_kind_of, leaves))
        if torch.jit.is_tracing() or any(map(internals.is_fake, inputs)):
            return self._for_tracer(kind, inputs), given, inputs
        key = kind, tuple(tensor.shape for tensor in inputs)
        if (call := self._by_sizes.get(key)) is None:
            call = self._fitting(kind, inputs) or self._captured(
                kind, inputs, internals.FREEZE.unflatten(leaves, structure)
            )
            self._remember(key, call)
        return call, given, inputs

    def _remember(self, key: Hashable, call: CapturedCall) -> None:
        if len(self._by_sizes) >= _MOST_REMEMBERED_SIZES:
            self._by_sizes = {}
        self._by_sizes[key] = call

    def _fitting(self, kind: Hashable, inputs: list[Tensor]) -> CapturedCall | None:
        sizes = [size for tensor in inputs for size in _sizes_of(tensor)]
        calls = (call for its_kind, call in self.captured if its_kind == kind)
        return next((call for call in calls if call.graph.takes_sizes(sizes)), None)

    def _for_tracer(self, kind: Hashable, inputs: list[Tensor]) -> CapturedCall:
        if (call := self._fitting(kind, inputs)) is None:
            raise RuntimeError(
                "this frozen model has no graph for these inputs, and can't capture one while it "
                "is traced or exported: call it with them once before"
            )
        if not (torch.jit.is_tracing() and _is_batch_of_one(inputs)):
            return call
        if call.for_any_batch is None:
            warnings.warn(
                f"This {self.source.name} treats a batch of 1 in its own way, so its trace may "
                "hold for no other. Trace a batch of 2 if you need those.",
                torch.jit.TracerWarning,
                stacklevel=2,
            )
        return call.for_any_batch or call

    def _captured(self, kind: Hashable, inputs: list[Tensor], arguments: Arguments) -> CapturedCall:
        internals.FREEZE.require()
        with _capturing, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            if call := self._fitting(kind, inputs):  # Another thread was first.
                return call
            call = self._add(kind, capture_call, arguments)
            if _is_batch_of_one(inputs):
                call.for_any_batch = self._for_any_batch(call, arguments)
            return call

    def _add(
        self, kind: Hashable, capture: Callable[..., CapturedCall], arguments: Arguments
    ) -> CapturedCall:
        known_state = len(self.source.state)
        try:
            call = capture(self.source, arguments)
        finally:
            if len(self.source.state) > known_state:  # The other graphs took that for a constant.
                self.forget()
        for _, other in self.captured:
            call.graph.share_constants(other.graph, self.source)
        if len(self.captured) == MOST_GRAPHS:
            self._by_sizes = {}
            warnings.warn(
                f"This frozen {self.source.name} keeps only {MOST_GRAPHS} graphs, and each new one "
                "takes seconds. Pass numbers that change as tensors.",
                stacklevel=2,
            )
        self.captured = [(kind, call), *self.captured[: MOST_GRAPHS - 1]]
        return call

    def _for_any_batch(self, call: CapturedCall, arguments: Arguments) -> CapturedCall | None:
        """Dynamo takes a size of 1 for a constant. So larger batches get their graph at once."""
        doubled = internals.map_tensors(_doubled, arguments)
        leaves, structure = internals.FREEZE.flatten(doubled)
        kind, results = (structure, tuple(map(_kind_of, leaves))), []
        try:
            other = self._fitting(kind, tensors_in(doubled)) or self._add(
                kind, capture_once, doubled
            )
            for each in call, other:
                with self.source.unchanged():
                    results.append(tensors_in(each([t.clone() for t in tensors_in(arguments)])))
            torch.testing.assert_close(*results, equal_nan=True)
        except (Uncapturable, AssertionError, RuntimeError, IndexError, ValueError):
            return None  # It takes no other batch, or its graph doesn't hold for this one.
        return other
