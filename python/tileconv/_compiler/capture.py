"""Runs each call of a model in the best way that works.

1. As one graph. Dynamo finds out whether that is possible before anything runs.
2. In pieces, as torch.compile would, with our convolutions in the code between the pieces.
3. Uncaptured, with only the convolutions ours.
"""

import itertools
import textwrap
import types
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tileconv import _torch_internals as internals
from tileconv._compiler.backend import Backend, graphs_on_this_thread
from tileconv._compiler.uncaptured import OurConvolutions, our_convolutions

PACKAGE = Path(__file__).parents[1]
GRAPH_LIMIT = 256
# Calls in a row that may be captured anew, although neither the inputs nor the model seem changed.
FUTILE_LIMIT = 4

Forward = Callable[..., Any]
_serial_numbers = itertools.count()


def _enter(forward: Forward, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo starts no graph in torch's own modules, such as an nn.Sequential, but does here."""
    return forward(*inputs, **keywords)


def new_entry() -> Forward:
    """Dynamo keeps graphs with the code object, and what it learns of sizes under its name."""
    name = f"compiled_model_{next(_serial_numbers)}"
    return types.FunctionType(_enter.__code__.replace(co_name=name), _enter.__globals__)


def _situation(model: Module) -> Hashable:
    """What most often decides whether a model can be captured."""
    modules = tuple((module.training, internals.hooks_of(module)) for module in model.modules())
    return modules, torch.is_grad_enabled()


def _kind_of_call(arguments: object) -> Hashable:
    tensors = [leaf for leaf in internals.leaves(arguments) if isinstance(leaf, Tensor)]
    kinds = tuple((t.dtype, t.requires_grad, t.is_nested or t.shape) for t in tensors)
    return kinds, torch.get_num_threads(), torch.is_autocast_enabled("cpu")


def has_lazy_layers(model: Module) -> bool:
    return any(map(is_lazy, itertools.chain(model.parameters(), model.buffers())))


class Capture:
    """The graphs of one model, and what has been learnt about it."""

    def __init__(
        self,
        backend: Backend,
        mode: Callable[[], OurConvolutions] = OurConvolutions,
        dynamic: bool | None = None,
    ) -> None:
        self._backend, self._mode, self._dynamic = backend, mode, dynamic
        self._entries: dict[bool, Forward] = {}  # By whether it must be one graph.
        self._called = False
        self._into_torch = False
        self._refusal: str | None = None
        self.breaks: dict[Hashable, str] = {}  # By situation: why it is not one graph.
        self._given_up: set[Hashable] = set()
        self._captured: set[Hashable] = set()
        self._futile = 0

    def refuse(self, reason: str) -> None:
        self._refusal = reason

    def why_uncaptured(self) -> str | None:
        return self._refusal or internals.why_dynamo_is_off()

    def run(
        self, model: Module, forward: Forward, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        first, self._called = not self._called, True
        situation = _situation(model) if self.breaks or self._given_up else None
        # Lazy layers draw their weights in the first call, and Dynamo would rewind the generator.
        if (
            self.why_uncaptured()
            or situation in self._given_up
            or (first and has_lazy_layers(model))
        ):
            return self._run_uncaptured(forward, inputs, keywords)

        graphs_before = graphs_on_this_thread.count
        if situation in self.breaks:
            result = self._run_in_pieces(forward, inputs, keywords)
        else:
            result = self._try_whole(model, forward, inputs, keywords)
        if graphs_on_this_thread.count == graphs_before:
            self._futile = 0
        else:
            self._note_capture(model, _kind_of_call((inputs, keywords)))
        return result

    def _entry(self, whole: bool) -> Forward:
        if whole not in self._entries:
            internals.never_capture_alone(OurConvolutions.__torch_function__)
            self._entries[whole] = torch.compile(
                new_entry(), backend=self._backend, fullgraph=whole, dynamic=self._dynamic
            )
        return self._entries[whole]

    def _try_whole(self, model: Module, *call: Any) -> Any:
        try:
            with internals.dynamo_settings(GRAPH_LIMIT, False, self._into_torch):
                return self._entry(whole=True)(*call)
        except internals.graph_limit_error():
            reason = None
        except internals.capture_error() as error:
            reason = describe_break(str(error), internals.error_stack(error))
            # Dynamo refuses this function for its file alone.
            if "`checkpoint_sequential`" in str(error) and not self._into_torch:
                self._into_torch = True
                return self._try_whole(model, *call)
        if reason is None:
            self._give_up(model, f"it has been captured {GRAPH_LIMIT} times")
            return self._run_uncaptured(*call)
        situation = _situation(model)
        result = self._run_in_pieces(*call)
        self.breaks[situation] = reason  # Only now: if that raised, the input was to blame.
        return result

    def _run_in_pieces(self, *call: Any) -> Any:
        entry = self._entry(whole=False)
        with (
            internals.dynamo_settings(GRAPH_LIMIT, suppress_errors=True),
            our_convolutions(self._backend.algorithm, self._mode),
        ):
            return entry(*call)

    def _run_uncaptured(self, *call: Any) -> Any:
        with our_convolutions(self._backend.algorithm, self._mode):
            return _enter(*call)

    def _note_capture(self, model: Module, kind_of_call: Hashable) -> None:
        key = _situation(model), kind_of_call
        self._futile += key in self._captured
        self._captured.add(key)
        if self._futile >= FUTILE_LIMIT:
            self._futile = 0
            self._give_up(
                model,
                "every call has to be captured anew. The model or a hook reads a Python value that "
                "keeps changing, such as a counter or a growing list (TORCH_LOGS=recompiles names "
                "it). Move that code into a function under @torch.compiler.disable",
            )

    def _give_up(self, model: Module, reason: str) -> None:
        self._given_up.add(_situation(model))
        warnings.warn(
            f"From now on only the convolutions of this {type(model).__name__} are tileconv's, so "
            f"it is slower, and its bits may depend on the number of threads: {reason}.",
            stacklevel=2,
        )


def describe_break(message: str, stack: Any) -> str:
    frames = [frame for frame in stack or () if Path(frame.filename).parent.parent != PACKAGE]
    place = f"{frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`: " if frames else ""
    return place + textwrap.shorten(message.strip().partition("\n")[0], 80)
