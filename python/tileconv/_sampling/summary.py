"""The table that `summary()` returns."""

from typing import Any

import numpy as np

from tileconv._sampling.labels import encode_labels

_CHUNK = 2**20
_HEADER = ("group", "items", "before", "draws", "after", "missed")


def count_draws(stream: Any, seed: int, epoch: int) -> np.ndarray:
    """How often the epoch draws each item."""
    draws = np.zeros(stream.item_count, np.int64)
    chunk = max(_CHUNK, stream.item_count)
    for first in range(0, stream.epoch_size, chunk):
        items = stream.draw(seed, epoch, first, 1, min(chunk, stream.epoch_size - first), False)
        draws += np.bincount(items, minlength=len(draws))
    return draws


def encode_groups(groups: Any, item_count: int) -> tuple[list[Any], np.ndarray]:
    names, group_of = encode_labels("groups", groups)
    if len(group_of) != item_count:
        raise ValueError(f"groups has {len(group_of)} entries, but there are {item_count} items")
    return names, group_of


def tabulate(title: str, draws: np.ndarray, names: list[Any], group_of: np.ndarray | None) -> str:
    item_total, draw_total = len(draws), int(draws.sum())

    def row(name: Any, items: int, drawn: float, missed: float) -> tuple[str, ...]:
        before, after = f"{items / item_total:.2%}", f"{drawn / draw_total:.2%}"
        return str(name), f"{items:,}", before, f"{drawn:,.0f}", after, f"{missed:,.0f}"

    rows: list[tuple[str, ...]] = [_HEADER]
    if group_of is not None:
        sums = (np.bincount(group_of, weights) for weights in (None, draws, draws == 0))
        rows += map(row, names, *sums)
    missed = item_total - int(np.count_nonzero(draws))
    rows.append(row("all", item_total, draw_total, missed))

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    return "\n".join([f"{title}: misses {missed / item_total:.1%} of the items", *lines])
