"""MultiplicativeLR."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, _warn_get_lr_called_within_step

from tileconv._sampling.arguments import non_negative

Factor = Callable[[int], float] | float


class MultiplicativeLR(LRScheduler):
    """At each epoch e from 1 on, multiplies each group's rate by `lr_lambda(e)`.

    With Python floats as rates it equals torch's class bit for bit, and it loads that class's
    state. docs/scheduler.md lists where it differs.

    Args:
        optimizer: The optimizer whose rates change.
        lr_lambda: A function of the epoch or a number, or a list with one for each group.
        last_epoch: The index of the last epoch, or -1 at the start.
    """

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, not a {type(optimizer).__name__}")
        group_count = len(optimizer.param_groups)
        self._shared = not isinstance(lr_lambda, list | tuple)
        if isinstance(lr_lambda, list | tuple):
            if len(lr_lambda) != group_count:
                raise ValueError(
                    f"lr_lambda has {len(lr_lambda)} entries for {group_count} parameter groups"
                )
            self.lr_lambdas = [_as_function(factor) for factor in lr_lambda]
        else:
            self.lr_lambdas = [_as_function(lr_lambda)] * group_count
        # The rates in float64, since a narrower tensor would round a small change away each time.
        self._exact_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: int | None = None) -> None:
        """Moves to the next epoch. If a factor is refused, nothing has changed."""
        before = self.last_epoch, self._step_count
        try:
            super().step(epoch)
        except Exception:
            self.last_epoch, self._step_count = before
            raise

    def get_lr(self) -> list[float | torch.Tensor]:
        """The rates that `step` is about to set. To read the present ones, use `get_last_lr`."""
        _warn_get_lr_called_within_step(self)
        self._cover_new_groups()
        rates = self._current_lrs()
        if self.last_epoch >= 1 and not self._is_initial:
            name = f"lr_lambda's factor for epoch {self.last_epoch}"
            rates = [
                rate * non_negative(name, function(self.last_epoch))
                for rate, function in zip(rates, self.lr_lambdas, strict=True)
            ]
        if self._get_lr_called_within_step:
            self._exact_lrs = rates
        return list(rates)

    def _get_closed_form_lr(self) -> list[float | torch.Tensor]:
        # Torch asks for this when given an epoch, and SequentialLR hands over by giving epoch 0.
        if self.last_epoch != 0:
            return self.get_lr()
        self._cover_new_groups()
        return [float(rate) for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Torch's keys and the present rates. Of a callable object, it holds the attributes."""
        self._cover_new_groups()
        return _plain(
            {
                "last_epoch": self.last_epoch,
                "_step_count": self._step_count,
                "base_lrs": self.base_lrs,
                "_last_lr": self._last_lr,
                "lr_lambdas": [_attributes(function) for function in self.lr_lambdas],
                # Unlike _last_lr, these include what later schedulers of a chain have done.
                "_exact_lrs": self._current_lrs(),
            }
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of torch's, and restores each rate that is still initial.

        A damaged or foreign state raises and changes nothing.
        """
        _check_state(state_dict, len(self.optimizer.param_groups))
        self._cover_new_groups()
        for function, saved in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            _restore_attributes(function, saved)
        self.last_epoch = state_dict["last_epoch"]
        self._step_count = state_dict["_step_count"]
        self.base_lrs = _plain(state_dict["base_lrs"])
        self._last_lr = _plain(state_dict["_last_lr"])
        self._exact_lrs = list(map(float, state_dict.get("_exact_lrs", self._last_lr)))
        for group, rate in zip(self.optimizer.param_groups, self._exact_lrs, strict=True):
            # Any other rate came from the optimizer's state, another scheduler or the user.
            if float(group["lr"]) != float(group.get("initial_lr", group["lr"])):
                continue
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _cover_new_groups(self) -> None:
        groups = self.optimizer.param_groups
        if len(groups) < len(self.lr_lambdas) or (
            len(groups) > len(self.lr_lambdas) and not self._shared
        ):
            raise ValueError(
                f"lr_lambda has {len(self.lr_lambdas)} entries, but the optimizer now has "
                f"{len(groups)} parameter groups. Only one shared function covers new groups"
            )
        for group in groups[len(self.lr_lambdas) :]:
            group.setdefault("initial_lr", _plain(group["lr"]))
            self.lr_lambdas.append(self.lr_lambdas[0])
            self.base_lrs.append(_plain(group["initial_lr"]))
            self._last_lr = [*self._last_lr, _plain(group["lr"])]
            self._exact_lrs.append(float(group["lr"]))

    def _current_lrs(self) -> list[float]:
        """Each group's rate. A tensor gives its float64 rate, unless something else changed it."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [
            exact if _rounds_to(exact, rate) else float(rate)
            for exact, rate in zip(self._exact_lrs, rates, strict=True)
        ]


@dataclass
class _Constant:
    """Not a lambda, so that the scheduler pickles and its state holds the number."""

    factor: float

    def __call__(self, epoch: int) -> float:
        return self.factor


def _as_function(factor: Any) -> Callable[[int], float]:
    return factor if callable(factor) else _Constant(non_negative("lr_lambda", factor))


def _rounds_to(exact: float, rate: float | torch.Tensor) -> bool:
    if not isinstance(rate, torch.Tensor):
        return False
    return torch.tensor(exact, dtype=rate.dtype, device="cpu").item() == rate.item()


def _plain(value: Any) -> Any:
    """A copy without NumPy's types, which the default `torch.load` refuses."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value


def _attributes(function: Any) -> dict[str, Any] | None:
    """The data of a callable object. Functions are code, and a checkpoint leaves them out."""
    if inspect.isroutine(function) or not isinstance(getattr(function, "__dict__", None), dict):
        return None
    return {
        name: value
        for name, value in vars(function).items()
        if not name.startswith("__") and not inspect.isroutine(value)
    }


def _restore_attributes(function: Any, saved: Mapping[str, Any] | None) -> None:
    if saved is None or _attributes(function) is None:
        return
    attributes = vars(function)
    for name, value in _plain(dict(saved)).items():
        present = attributes.get(name)
        if isinstance(present, np.generic | np.ndarray) and value is not None:
            # Its arithmetic depends on its dtype. Indexing with () gives a scalar back.
            dtype = present.dtype if present.dtype.kind == "f" else None
            value = np.asarray(value, dtype)[()]
        attributes[name] = value


def _is_rate(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and _is_rate(value.item())
    return isinstance(value, int | float | np.floating) and bool(value >= 0)


def _check_state(state: Any, group_count: int) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a scheduler's state is a dict, not a {type(state).__name__}")
    for key in ("lr_lambdas", "last_epoch", "_step_count", "base_lrs", "_last_lr"):
        if key not in state:
            raise ValueError(f"not the state of a MultiplicativeLR: it lacks {key!r}")
    for key in ("last_epoch", "_step_count"):
        if not isinstance(state[key], int | float | np.integer) or not math.isfinite(state[key]):
            raise ValueError(f"the state is damaged: {key} is {state[key]!r}")
    for key in ("lr_lambdas", "base_lrs", "_last_lr", "_exact_lrs"):
        values = state.get(key, state["_last_lr"])
        valid = _is_attributes if key == "lr_lambdas" else _is_rate
        if not isinstance(values, list | tuple) or not all(map(valid, values)):
            raise ValueError(f"the state is damaged: {key} is {values!r}")
        if len(values) != group_count:
            raise ValueError(
                f"the state's {key} has {len(values)} entries for {group_count} parameter groups"
            )


def _is_attributes(value: Any) -> bool:
    return value is None or isinstance(value, Mapping)
