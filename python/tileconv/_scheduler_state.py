"""What MultiplicativeLR's state dict may hold, and how objects' attributes pass through it."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def plain(value: Any) -> Any:
    """A copy without NumPy's types, which the default `torch.load` refuses."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def attributes(owner: Any) -> dict[str, Any] | None:
    """The data of an object. Functions are code, and a checkpoint leaves them out."""
    if inspect.isroutine(owner) or not isinstance(getattr(owner, "__dict__", None), dict):
        return None
    return {
        name: value
        for name, value in vars(owner).items()
        if not name.startswith("__") and not inspect.isroutine(value)
    }


def restore_attributes(owner: Any, saved: Mapping[str, Any] | None) -> None:
    if saved is None or attributes(owner) is None:
        return
    for name, value in plain(dict(saved)).items():
        present = vars(owner).get(name)
        if isinstance(present, np.generic | np.ndarray) and value is not None:
            # Its arithmetic depends on its dtype. Indexing with () gives a scalar back.
            dtype = present.dtype if present.dtype.kind == "f" else None
            value = np.asarray(value, dtype)[()]
        vars(owner)[name] = value


def check_state(state: Any, group_count: int, earliest_epoch: int) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a scheduler's state is a dict, not a {type(state).__name__}")
    for key in ("lr_lambdas", "last_epoch", "_step_count", "base_lrs", "_last_lr"):
        if key not in state:
            raise ValueError(f"not the state of a MultiplicativeLR: it lacks {key!r}")
    for key, least in (("last_epoch", earliest_epoch), ("_step_count", 0)):
        if not _is_finite_from(least, state[key]) or state[key] % 1:
            raise ValueError(f"the state is damaged: {key} is {state[key]!r}")
    for key in ("lr_lambdas", "base_lrs", "_last_lr", "_exact_lrs"):
        values = state.get(key, state["_last_lr"])
        valid = _is_attributes if key == "lr_lambdas" else is_rate_or_factor
        if not isinstance(values, list | tuple) or not all(map(valid, values)):
            raise ValueError(f"the state is damaged: {key} is {values!r}")
        if len(values) != group_count:
            raise ValueError(
                f"the state's {key} has {len(values)} entries for {group_count} parameter groups"
            )


def is_rate_or_factor(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return _is_finite_from(0, value)


def _is_finite_from(least: int, value: Any) -> bool:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return is_number and not isinstance(value, bool) and bool(least <= value < math.inf)


def _is_attributes(value: Any) -> bool:
    return value is None or isinstance(value, Mapping)
