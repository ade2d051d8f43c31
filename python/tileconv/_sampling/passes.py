"""One pass over a sampler: where it stands, and the iterator that users hold."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tileconv._sampling.ranks import Shard

if TYPE_CHECKING:
    from tileconv._sampling.base import StreamSampler

# Enough to hide the cost of a native call, and few enough for the ints to stay in the cache.
_CHUNK = 2048


@dataclass
class Cursor:
    """How far a pass has come, in positions of the stream that all ranks share."""

    epoch: int
    chunk_end: int
    step: int = 1
    chunk: Iterator[int] = field(default_factory=lambda: iter(()))
    ended: bool = False

    @property
    def consumed(self) -> int:
        return self.chunk_end - operator.length_hint(self.chunk) * self.step


class Pass:
    """Takes its epoch at the first draw: loaders make iterators that they never use, and Lightning
    calls `set_epoch` after making one."""

    def __init__(self, sampler: "StreamSampler") -> None:
        self.sampler = sampler
        self.cursor: Cursor | None = None

    def chunks(self) -> Iterator[Iterator[int]]:
        sampler = self.sampler
        cursor = self.cursor = sampler._begin_pass(self.cursor)
        stream, seed, shard = sampler._stream, sampler.seed, sampler._shard
        cursor.step = shard.num_replicas
        while count := self._next_count(stream.epoch_size, cursor, shard):
            first = cursor.chunk_end + shard.rank
            items = stream.draw(seed, cursor.epoch, first, cursor.step, count, sampler.endless)
            cursor.chunk, cursor.chunk_end = (
                iter(items.tolist()),
                cursor.chunk_end + count * cursor.step,
            )
            yield cursor.chunk
        cursor.ended = True

    def _next_count(self, epoch_size: int, cursor: Cursor, shard: Shard) -> int:
        # An endless pass also stops at each epoch's end, since the next may be slow to prepare.
        done = cursor.chunk_end % epoch_size if self.sampler.endless else cursor.chunk_end
        return min(_CHUNK, shard.length(max(epoch_size - done, 0)))


class PassIterator(itertools.chain):
    """A chain, because its `__next__` is several times as fast as one written in Python.

    torchdata's StatefulDataLoader saves and loads the state of the sampler, and then of this.
    """

    _pass: Pass

    @classmethod
    def over(cls, sampler: "StreamSampler") -> "PassIterator":
        new_pass = Pass(sampler)
        iterator: Any = cls.from_iterable(new_pass.chunks())
        iterator._pass = new_pass
        return iterator

    def state_dict(self) -> dict[str, Any]:
        sampler, cursor = self._pass.sampler, self._pass.cursor
        if cursor is None:
            return sampler._state(*sampler._next_start()).to_dict()
        return sampler._state(cursor.epoch, cursor.consumed).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._pass.cursor is not None:
            raise RuntimeError("this iterator has begun its pass: load the state into a new one")
        self._pass.cursor = self._pass.sampler._restore_pass(state_dict)
