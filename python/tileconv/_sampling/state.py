"""The state dict. Checkpoints hold it, so every released version must keep loading."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from tileconv._sampling import arguments

VERSION = 1


@dataclass(frozen=True)
class State:
    sampler: str
    num_samples: int
    endless: bool
    fingerprint: str
    seed: int
    epoch: int
    consumed: int  # Over all ranks, so that any rank of any number can load it.
    manual_epochs: bool

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def parse(self, saved: Any) -> "State":
        """Reads a state dict, which must be of the same stream as this state."""
        if not isinstance(saved, Mapping):
            raise TypeError(f"a sampler's state is a dict, not a {type(saved).__name__}")
        if isinstance(saved.get("version"), int) and saved["version"] != VERSION:
            raise ValueError(
                f"the state has version {saved['version']!r}, but this tileconv reads {VERSION}"
            )
        for key, own in self.to_dict().items():
            if key not in saved:
                raise ValueError(f"not the state of a tileconv sampler: it lacks {key!r}")
            if type(saved[key]) is not type(own):
                raise ValueError(f"the state is damaged: {key} is {saved[key]!r}")
        state = State(**{field.name: saved[field.name] for field in fields(State)})
        for key in ("sampler", "num_samples", "endless"):
            if getattr(state, key) != getattr(self, key):
                raise ValueError(
                    f"the state was saved with {key}={getattr(state, key)!r}, but here it is "
                    f"{getattr(self, key)!r}: the weights or other arguments have changed"
                )
        if state.fingerprint != self.fingerprint:
            raise ValueError(
                "the state was saved for other weights, labels, shares or repeat factors, "
                "or with another value of replacement"
            )
        last = arguments.LARGEST_EPOCH if self.endless else self.num_samples
        arguments.integer("the state's seed", state.seed, 0, 2**64 - 1)
        arguments.integer("the state's epoch", state.epoch, 0, arguments.LARGEST_EPOCH)
        arguments.integer("the state's consumed", state.consumed, 0, last)
        return state


def fingerprint(stream: Any) -> str:
    """A hash of the arrays that define a native stream."""
    digest = hashlib.sha256()
    for argument in stream.arguments():
        if isinstance(argument, np.ndarray):
            digest.update(argument.dtype.kind.encode())
            digest.update(argument.data)
    return digest.hexdigest()[:32]
