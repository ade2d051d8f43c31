"""Turns what users pass into what the native streams take, or says what is wrong with it."""

import math
import operator
from typing import Any

import numpy as np
import torch

LARGEST_COUNT = 2**53
LARGEST_EPOCH = 2**62


def integer(name: str, value: Any, low: int, high: int = LARGEST_COUNT) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, but is {value}")
    return operator.index(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def optional_boolean(name: str, value: Any) -> bool | None:
    return None if value is None else boolean(name, value)


def as_array(values: Any) -> np.ndarray:
    """Like `np.asarray`, but also for tensors that need gradients or lie on a GPU."""
    if isinstance(values, torch.Tensor):
        # NumPy has no bfloat16.
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = [item.tolist() if isinstance(item, torch.Tensor) else item for item in values]
    return np.asarray(values)


def vector(name: str, values: Any) -> np.ndarray:
    """One value for each item, of whatever dtype, and not copied if that can be helped."""
    try:
        array = as_array(values)
    except ValueError as error:
        raise ValueError(f"{name} must hold one value for each item, not lists") from error
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be a list, array or tensor, but its type is {type(values).__name__}"
        )
    if array.ndim > 1:
        raise ValueError(f"{name} must hold one value for each item, but has shape {array.shape}")
    return array


def float_vector(name: str, values: Any) -> np.ndarray:
    array = vector(name, values)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}")
    try:
        return np.require(array, np.float64, ["CONTIGUOUS", "ALIGNED"])
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}") from error
