"""The private copy of a model, which a frozen one captures its graphs from."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tileconv._compiler.model import uncompile


def storage_of(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else None


def private_copy(model: Module, stand_ins: dict[int, Module]) -> Module:
    """`stand_ins` take the places of the modules that have their keys as ids."""
    # `deepcopy` refuses a computed tensor, such as the one that the old `weight_norm` keeps.
    values = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    with torch.inference_mode(False):
        own = copy.deepcopy(model, {**memo, **stand_ins})
    for module in own.modules():
        uncompile(module)
    own.eval()
    return own.requires_grad_(False)


class Source:
    def __init__(self, model: Module, algorithm: str) -> None:
        self.model, self.algorithm, self.name = model, algorithm, type(model).__name__
        self.state: list[Tensor] = []  # What any of its graphs writes to, and none may fold.
        self._of_original: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def note_original(self, original: Module) -> None:
        self._of_original.update({id(t): t for t in (*original.parameters(), *original.buffers())})

    def is_of_original(self, value: object) -> bool:
        return id(value) in self._of_original

    def is_state(self, value: object) -> bool:
        return any(t is value or storage_of(t) == (storage_of(value) or -1) for t in self.state)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For a call that only tries something out."""
        tensors = [*self.state, *self.model.buffers()]
        before = [tensor.clone() for tensor in tensors]
        try:
            with torch.random.fork_rng([]):
                yield
        finally:
            for tensor, value in zip(tensors, before, strict=True):
                if not torch.equal(tensor, value):
                    tensor.copy_(value)
