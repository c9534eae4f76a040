"""Copying a caller's state without ever holding it twice on a GPU."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor

from purestep._values import checksums, tree
from purestep._values.state import TrainState, frozen_tensors, park

T = TypeVar("T")
_OWN_MEMORY = ("cuda",)
"""The devices on which moving a tensor to the host makes room."""


class _OnHost(NamedTuple):
    values: Tensor
    device: torch.device


class Handover(Generic[T]):
    """Make one, delete your own name for the tree, and then call `take`.

    Each tensor is let go as soon as it is copied, so a tree that nobody else holds is freed as its
    copy grows.
    """

    def __init__(self, given: T) -> None:
        self._leaves, self._structure = tree.flatten(given)
        checksums.refuse_writes(frozen_tensors(given), thorough=True)
        frozen = set(map(id, frozen_tensors(given)))
        self._copied = [
            at
            for at, leaf in enumerate(self._leaves)
            if isinstance(leaf, Tensor) and id(leaf) not in frozen
        ]
        self._given: Callable[[], TrainState | None] = (
            weakref.ref(given) if isinstance(given, TrainState) else lambda: None
        )

    def take(self, *, evict: bool = False) -> T:
        """A copy that shares no memory with what was given, but for the frozen weights.

        With ``evict``, a state that the caller still holds waits on the host until it is next read.
        """
        leaves = self._leaves
        self._leaves = []
        held = self._given()
        evicts = False
        if evict and held is not None and held.device.type in _OWN_MEMORY:
            park(held, functools.partial(_brought_back, self._structure, leaves))
            evicts = True
        copies = list(leaves)
        for at in self._copied:
            copies[at] = leaves[at].clone()
            if evicts:
                _evict(leaves, at)
            else:
                leaves[at] = None
        return self._structure.unflatten(copies)  # type: ignore[return-value]


def _evict(leaves: list[Any], at: int) -> None:
    """Whenever this is interrupted, the list has the leaf's values in one form or the other."""
    leaf = leaves[at]
    if type(leaf) is not Tensor or leaf.device.type not in _OWN_MEMORY or leaf.requires_grad:
        return
    original = weakref.ref(leaf)
    leaves[at] = _OnHost(leaf.to("cpu", copy=True), leaf.device)
    del leaf
    alive = original()
    if alive is not None:  # held elsewhere, so moving it would free nothing
        leaves[at] = alive


def _brought_back(structure: optree.PyTreeSpec, leaves: list[Any]) -> Any:
    with torch.inference_mode(False):
        return structure.unflatten(
            leaf.values.to(leaf.device) if type(leaf) is _OnHost else leaf for leaf in leaves
        )
