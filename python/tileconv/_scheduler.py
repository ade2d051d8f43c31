"""MultiplicativeLR."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tileconv._sampling.arguments import non_negative
from tileconv._scheduler_state import (
    attributes,
    check_state,
    is_rate_or_factor,
    plain,
    restore_attributes,
)
from tileconv._torch_internals import SCHEDULER

Factor = Callable[[int], float] | float

# Any other attribute is a subclass's or the user's, and goes through the state as it is.
_OWN_ATTRIBUTES = {
    *("optimizer", "lr_lambdas", "last_epoch", "base_lrs", "_step_count", "_last_lr"),
    *("_get_lr_called_within_step", "_is_initial", "_shared", "_exact_lrs", "_groups_at_start"),
}


class MultiplicativeLR(LRScheduler):
    """At each epoch e from 1 on, multiplies each group's rate by `lr_lambda(e)`.

    With Python floats as rates it equals torch's class bit for bit, and it loads that class's
    state. docs/scheduler.md lists where it differs.

    Args:
        optimizer: The optimizer whose rates change.
        lr_lambda: A function of the epoch or a number, or a list with one for each group.
        last_epoch: The index of the last epoch, or -1 at the start.
    """

    _groups_at_start: list[dict[str, Any]] | None = None  # An older pickle lacks it.

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        SCHEDULER.require()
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
        self._groups_at_start = optimizer.param_groups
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
        if not self._get_lr_called_within_step:
            message = "get_lr gives the next step's rates. For the present ones, use get_last_lr"
            warnings.warn(message, stacklevel=2)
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
        """Torch's keys, the present rates, and the attributes of a subclass or callable object."""
        self._cover_new_groups()
        return plain(
            {
                **_added(attributes(self) or {}),
                "last_epoch": self.last_epoch,
                "_step_count": self._step_count,
                "base_lrs": self.base_lrs,
                "_last_lr": self._last_lr,
                "lr_lambdas": [attributes(function) for function in self.lr_lambdas],
                # Unlike _last_lr, these include what later schedulers of a chain have done.
                "_exact_lrs": self._current_lrs(),
            }
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of torch's, and restores each rate that is still initial.

        A damaged or foreign state raises and changes nothing.
        """
        # Each SequentialLR round a scheduler takes 1 off its epoch, until its turn comes.
        check_state(state_dict, len(self.optimizer.param_groups), min(self.last_epoch, -2))
        self._cover_new_groups()
        for function, saved in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            factor = (saved or {}).get("factor", 1)
            if isinstance(function, _Constant) and not is_rate_or_factor(factor):
                raise ValueError(f"the state is damaged: lr_lambdas holds the factor {factor!r}")
        restore_attributes(self, _added(state_dict))
        for function, saved in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            restore_attributes(function, saved)
        self.last_epoch = state_dict["last_epoch"]
        self._step_count = state_dict["_step_count"]
        self.base_lrs = plain(state_dict["base_lrs"])
        self._last_lr = plain(state_dict["_last_lr"])
        self._exact_lrs = list(map(float, state_dict.get("_exact_lrs", self._last_lr)))
        if "_exact_lrs" in state_dict or self._may_restore_torchs_rates():
            self._restore_initial_groups()

    def _may_restore_torchs_rates(self) -> bool:
        """Torch's state has the rates of its own last step. Other schedulers may have moved on."""
        # An optimizer that loads its state gets a new list of groups, with the true rates.
        groups = self._groups_at_start
        return self.last_epoch >= 0 and (groups is None or groups is self.optimizer.param_groups)

    def _restore_initial_groups(self) -> None:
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
            group.setdefault("initial_lr", plain(group["lr"]))
            self.lr_lambdas.append(self.lr_lambdas[0])
            self.base_lrs.append(plain(group["initial_lr"]))
            self._last_lr = [*self._last_lr, plain(group["lr"])]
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


def _added(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _OWN_ATTRIBUTES}


def _rounds_to(exact: float, rate: float | torch.Tensor) -> bool:
    if not isinstance(rate, torch.Tensor):
        return False
    return torch.tensor(exact, dtype=rate.dtype, device="cpu").item() == rate.item()
