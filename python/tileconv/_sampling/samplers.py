"""The three samplers, each of which only checks its arguments and builds a native stream."""

import math
import warnings
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

from tileconv import _C
from tileconv._sampling import arguments
from tileconv._sampling.base import StreamSampler
from tileconv._sampling.labels import by_value, encode_labels


class WeightedSampler(StreamSampler):
    """Draws item i in proportion to `weights[i]`, in place of torch's WeightedRandomSampler.

    Args:
        weights: A number for each item, finite and not negative. Zero is never drawn.
        num_samples: The length of an epoch over all ranks. By default, the number of weights.
        replacement: Whether an epoch may draw an item more than once.
        generator: Drawn from once, here, for the seed. Every rank must get the same number.
        dataset: If given, weights of another length are refused.
        seed: Decides the stream, which `torch.manual_seed` doesn't. The same on every rank.
        num_replicas: The number of ranks. By default, torch.distributed's.
        rank: This process's rank. By default, torch.distributed's.
        endless: Whether a pass runs on from epoch to epoch, for training by iterations.
    """

    _kind = "WeightedSampler"

    def __init__(
        self,
        weights: Any,
        num_samples: int | None = None,
        replacement: bool = True,
        generator: torch.Generator | None = None,
        *,
        dataset: Sized | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        endless: bool = False,
    ) -> None:
        super().__init__(seed, num_replicas, rank, endless)
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator, but is {generator!r}")
        self.replacement = arguments.boolean("replacement", replacement)
        self._fixed_num_samples = _optional_num_samples(num_samples)
        self._dataset_size = None if dataset is None else len(dataset)
        self._set_stream(self._build_stream(weights))
        if generator is not None:
            drawn = torch.empty((), dtype=torch.int64, device=generator.device)
            self.seed ^= int(drawn.random_(generator=generator))

    def set_weights(self, weights: Any) -> None:
        """Replaces the weights from the next pass on."""
        self._set_stream(self._build_stream(weights))

    def _build_stream(self, weights: Any) -> Any:
        values = arguments.float_vector("weights", weights)
        if self._dataset_size not in (None, len(values)):
            raise ValueError(
                f"there are {len(values)} weights, but the dataset has {self._dataset_size} items. "
                "For weights of classes, pass class_weights[labels], or use ClassBalancedSampler"
            )
        num_samples = self._fixed_num_samples or len(values)
        if self.replacement:
            return _C.AliasStream(values, num_samples)
        stream = _C.RaceStream(values, num_samples)
        if num_samples == stream.positive_count:
            warnings.warn(
                f"without replacement, {num_samples} draws take each item of positive weight once, "
                "so the weights only order the epoch and balance nothing. "
                "Pass replacement=True or a smaller num_samples",
                stacklevel=3,
            )
        return stream


class ClassBalancedSampler(StreamSampler):
    """Gives each class its share, and repeats no item before its class has given them all.

    Args:
        labels: Each item's class, as numbers or strings in a list, array, tensor or pandas column.
        num_samples: The length of an epoch over all ranks. By default, the number of labels.
        power: A class's share is proportional to `count ** (1 - power)`: 0 keeps the natural mix,
            and 1 is even.
        shares: In place of `power`, `{label: share}` for every class. They need not sum to 1.
        seed, num_replicas, rank, endless: As for `WeightedSampler`.
    """

    _kind = "ClassBalancedSampler"

    def __init__(
        self,
        labels: Any,
        num_samples: int | None = None,
        *,
        power: float = 1.0,
        shares: Mapping[Any, float] | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        endless: bool = False,
    ) -> None:
        super().__init__(seed, num_replicas, rank, endless)
        num_samples = _optional_num_samples(num_samples)
        power = arguments.non_negative("power", power)
        if shares is not None and power != 1:
            raise ValueError(f"pass shares or power, not both: power is {power}")
        self._class_labels, classes = encode_labels("labels", labels)
        if not self._class_labels:
            raise ValueError("labels is empty")
        if shares is None:
            by_class = _shares_from_power(np.bincount(classes).tolist(), power)
        else:
            by_class = _shares_in_order(shares, self._class_labels)
        self._set_stream(_C.ClassStream(classes, np.array(by_class), num_samples or len(classes)))

    def _default_groups(self) -> tuple[list[Any], np.ndarray | None]:
        classes, *_ = self._stream.arguments()
        return self._class_labels, classes


class RepeatFactorSampler(StreamSampler):
    """Gives item i `floor(r)` or `ceil(r)` times in each shuffled epoch of `round(sum(r))` items.

    Args:
        repeat_factors: Each item's r, finite and not negative. Under 1, it subsamples.
        seed, num_replicas, rank, endless: As for `WeightedSampler`.
    """

    _kind = "RepeatFactorSampler"

    def __init__(
        self,
        repeat_factors: Any,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        endless: bool = False,
    ) -> None:
        super().__init__(seed, num_replicas, rank, endless)
        self._set_stream(_C.RepeatStream(arguments.float_vector("repeat_factors", repeat_factors)))


def _optional_num_samples(num_samples: int | None) -> int | None:
    return None if num_samples is None else arguments.integer("num_samples", num_samples, 1)


def _shares_from_power(counts: list[int], power: float) -> list[float]:
    # Relative to the largest share, so that none overflows. NumPy's power varies with the CPU.
    reference = max(counts) if power < 1 else min(counts)
    return [math.pow(count / reference, 1 - power) for count in counts]


def _shares_in_order(shares: Any, labels: list[Any]) -> list[float]:
    if not hasattr(shares, "items"):
        raise TypeError(f"shares must be {{label: share}}, but its type is {type(shares).__name__}")
    given = {by_value(label): share for label, share in shares.items()}
    known = set(labels)
    for label in given:
        if label not in known:
            raise ValueError(f"shares names {label!r}, which is not a label such as {labels[0]!r}")
    for label in labels:
        if label not in given:
            raise ValueError(f"shares lacks the label {label!r}. To leave a class out, give it 0")
    return [arguments.non_negative(f"shares[{label!r}]", given[label]) for label in labels]
