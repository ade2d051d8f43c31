"""What the three samplers share: ranks, epochs and resuming."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from tileconv._sampling import arguments, callers, ranks, state, summary
from tileconv._sampling.passes import Cursor, PassIterator


class StreamSampler(DistributedSampler[int]):
    """Deals out a native stream: rank k of W takes its positions k, k + W, and so on.

    It is a DistributedSampler only in type, since Lightning would shard anything else again.
    """

    shuffle = True
    drop_last = False
    _kind: str  # Names the sampler in its state, for a user's subclass too.
    # Only warnings depend on these two. An older pickle lacks them, so they start in the class.
    _user_sets_epochs = False
    _loaded_at: tuple[int, int] | None = None  # A state's epoch and position, until they are past.

    def __init__(self, seed: int, num_replicas: int | None, rank: int | None, endless: bool):
        self.seed = arguments.integer("seed", seed, -(2**63), 2**64 - 1) % 2**64
        self.endless = arguments.boolean("endless", endless)
        self._fixed_shard = ranks.fixed_shard(rank, num_replicas)
        self.epoch = 0
        self._manual_epochs = False
        self._resume_at = 0  # Where in `epoch` the next pass starts.
        self._cursor: Cursor | None = None  # The latest pass, until the epoch is set or loaded.
        self._requested_epoch: int | None = None  # From set_epoch, until a pass begins.

    def _set_stream(self, stream: Any) -> None:
        self._stream = stream
        self._fingerprint: str | None = None

    @property
    def _shard(self) -> ranks.Shard:
        return self._fixed_shard or ranks.current_shard()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._shard.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._shard.num_replicas

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """The length of an epoch, over all ranks."""
        return self._stream.epoch_size

    def __len__(self) -> int:
        """The length of a whole epoch on each rank."""
        if self.endless:
            raise TypeError("an endless sampler has no length")
        return self._shard.length(self.num_samples)

    def __bool__(self) -> bool:
        # Otherwise `if sampler:` would ask an endless sampler for its length.
        return True

    def __iter__(self) -> Iterator[int]:
        return PassIterator.over(self)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next passes. From now on, nothing else advances it.

        A loaded position is kept if `epoch` is the one that was saved.
        """
        epoch = arguments.integer("epoch", epoch, 0, arguments.LARGEST_EPOCH)
        if epoch != self.epoch:
            self._move_to(epoch, 0)
        self._manual_epochs = True
        self._requested_epoch = epoch
        self._user_sets_epochs = self._user_sets_epochs or not callers.is_a_loaders_own_count()

    def indices(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """This rank's positions `start` to `stop` of `self.epoch`, as int64. It changes nothing.

        As in a slice, `stop` is cut to the length. An endless sampler goes on into later epochs.
        """
        shard = self._shard
        length = shard.length(self.num_samples)
        limit = arguments.LARGEST_EPOCH // shard.num_replicas
        start = arguments.integer("start", start, 0, limit)
        stop = length if stop is None else arguments.integer("stop", stop, 0, 2**63 - 1)
        count = max((stop if self.endless else min(stop, length)) - start, 0)
        first = start * shard.num_replicas + shard.rank
        return torch.from_numpy(
            self._stream.draw(self.seed, self.epoch, first, shard.num_replicas, count, self.endless)
        )

    def summary(self, groups: Any = None) -> str:
        """A table of what `self.epoch` draws over all ranks, and of the items that it misses.

        `groups` holds each item's class or dataset, and gives the table a row for each.
        """
        draws = summary.count_draws(self._stream, self.seed, self.epoch)
        title = f"{type(self).__name__}, epoch {self.epoch}"
        if groups is None:
            return summary.tabulate(title, draws, *self._default_groups())
        return summary.tabulate(title, draws, *summary.encode_groups(groups, len(draws)))

    def _default_groups(self) -> tuple[list[Any], np.ndarray | None]:
        return [], None

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where to resume. It is the same on every rank.

        In mid-epoch under a DataLoader, which draws ahead, pass `consumed`: how many samples of
        this epoch all ranks together have trained on, those before a resume included.
        """
        cursor = self._cursor
        if consumed is not None:
            # The ranks' last round may have wrapped past the end.
            most = self.num_samples + self.num_replicas - 1
            most = arguments.LARGEST_EPOCH if self.endless else most
            consumed = arguments.integer("consumed", consumed, 0, most)
        if cursor is None or (cursor.ended and not consumed):
            epoch, position = self._next_start()
        else:
            epoch, position = cursor.epoch, cursor.consumed
        return self._state(epoch, position if consumed is None else consumed).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass go on from the saved position, with the saved seed.

        A state that is damaged, or of another sampler or other weights, raises and changes nothing.
        """
        saved = self._state(0, 0).parse(state_dict)
        self.seed = saved.seed
        self._manual_epochs |= saved.manual_epochs
        self._move_to(saved.epoch, saved.consumed)
        self._loaded_at = saved.epoch, saved.consumed

    def _state(self, epoch: int, consumed: int) -> state.State:
        if self._fingerprint is None:
            self._fingerprint = state.fingerprint(self._stream)
        return state.State(
            sampler=self._kind,
            num_samples=self.num_samples,
            endless=self.endless,
            fingerprint=self._fingerprint,
            seed=self.seed,
            epoch=epoch,
            consumed=consumed if self.endless else min(consumed, self.num_samples),
            manual_epochs=self._manual_epochs,
        )

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self._resume_at, self._cursor = epoch, position, None

    def _next_start(self) -> tuple[int, int]:
        """The epoch and the position of a pass that begins now."""
        if self._cursor is None or self._manual_epochs:
            return self.epoch, self._resume_at
        touched = -(-self._cursor.consumed // self.num_samples) if self.endless else 1
        return self.epoch + max(touched, 1), 0

    def _begin_pass(self, restored: Cursor | None) -> Cursor:
        """Called at a pass's first draw. A set_epoch since its restoration overrides that."""
        self._requested_epoch = None
        if restored is not None and restored is self._cursor:
            cursor = restored
        else:
            cursor = Cursor(*self._next_start())
            self.epoch, self._resume_at, self._cursor = cursor.epoch, 0, cursor
        self._check_is_past_loaded_state(cursor)
        callers.check_pass(self, cursor)
        return cursor

    def _check_is_past_loaded_state(self, cursor: Cursor) -> None:
        if self._loaded_at is None or (cursor.epoch, cursor.consumed) == self._loaded_at:
            return
        (epoch, consumed), self._loaded_at = self._loaded_at, None
        if (cursor.epoch, cursor.consumed) < (epoch, consumed):
            callers.warn(
                f"the sampler was resumed after {consumed} samples of epoch {epoch}, but now draws "
                f"epoch {cursor.epoch} again. Each pass needs set_epoch with the run's own epoch: "
                "the loaders of Accelerate and Fabric call it with a count of theirs"
            )

    def _restore_pass(self, state_dict: Mapping[str, Any]) -> Cursor | None:
        """Gives the saved position to one iterator, and moves later passes on beyond it.

        StatefulDataLoader loads only when its loop starts, so after that loop's `set_epoch`, which
        must stand. If the saved pass had finished, it then drops the iterator for a new one.
        """
        self.load_state_dict(state_dict)
        restored = Cursor(self.epoch, self._resume_at)
        self._resume_at = 0
        if self._requested_epoch is not None:
            self.epoch = self._requested_epoch
        self._cursor = restored if self.epoch <= restored.epoch else None
        return self._cursor
