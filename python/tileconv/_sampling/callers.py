"""Warns of the ways in which other libraries' loaders lose or repeat a sampler's items.

They tell a sampler nothing, so it finds them on the call stack, once for each pass. Only warnings
depend on what it finds there, and an attribute that a library has renamed costs only its warning.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tileconv._sampling.base import StreamSampler
    from tileconv._sampling.passes import Cursor

_ACCELERATE = ("accelerate.data_loader",)
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader",)


def is_a_loaders_own_count() -> bool:
    """Whether the running `set_epoch` comes from a loader that counts from 0 in each process."""
    return any(frame.f_code.co_name == "__iter__" for frame in _frames(_ACCELERATE + _FABRIC))


def check_pass(sampler: "StreamSampler", cursor: "Cursor") -> None:
    """Called at the first draw of a pass, which starts at `cursor`."""
    if sampler.num_replicas > 1 and any(_frames(_ACCELERATE)):
        warn(
            f"the sampler gives this rank 1/{sampler.num_replicas} of each epoch, and Accelerate, "
            "which Hugging Face's Trainer also uses, shards that again, so the rest is lost. "
            "Make the sampler with num_replicas=1"
        )
    if not sampler._manual_epochs and not sampler.endless:
        _check_epoch_is_the_frameworks(cursor.epoch)
    _check_stateful_loader(sampler, cursor)


def warn(message: str) -> None:
    # The user's own line is an unknown number of frames away, so the message names the library.
    warnings.warn(f"tileconv: {message}. docs/samplers.md has the recipes", stacklevel=2)


def _check_epoch_is_the_frameworks(epoch: int) -> None:
    counts = [getattr(loader, "iteration", 0) for loader in _objects(_ACCELERATE)]
    for loop in _objects(_LIGHTNING):
        with contextlib.suppress(AttributeError):
            # A checkpoint from an epoch's end doesn't count that epoch as processed yet.
            epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
            counts.append(epochs.started if batches.is_last_batch else epochs.processed)
    if max(counts, default=0) > epoch:
        warn(
            f"training is in epoch {max(counts)}, but the sampler wasn't told in time, and draws "
            f"epoch {epoch}. When you resume, call sampler.set_epoch before the loader starts"
        )


def _check_stateful_loader(sampler: "StreamSampler", cursor: "Cursor") -> None:
    """Behind a batch sampler without state, torchdata resumes by skipping batches of a new pass."""
    batches = next(_objects(_TORCHDATA), None)
    sources = [getattr(batches, name, None) for name in ("_index_sampler", "_sampler_iter")]
    if sources[0] is None or any(hasattr(source, "state_dict") for source in sources):
        return
    is_skipping = getattr(batches, "_sampler_iter_yielded", 0) > 0
    cause = f"StatefulDataLoader can't save the sampler through a {type(sources[0]).__name__}"
    if is_skipping and cursor.consumed:
        warn(f"{cause}, and skips batches that the sampler's state has skipped too. Load only one")
    elif (is_skipping or cursor.epoch) and not (sampler._user_sets_epochs or sampler.endless):
        warn(
            f"{cause}, so a resumed run goes on in epoch 0. Save the epoch beside the loader's "
            "state, and call set_epoch before each pass"
        )


def _frames(modules: tuple[str, ...]) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def _objects(modules: tuple[str, ...]) -> Iterator[Any]:
    """Those whose methods are running, from the innermost outwards."""
    return (frame.f_locals["self"] for frame in _frames(modules) if "self" in frame.f_locals)
