"""Which keys an attention's queries may see. To name too many is always safe.

A mask is taken apart into the conditions that it joins. Causal, windowed and padding masks then
take time in proportion to the length, and only a mask of another kind is looked at in full.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

HIDING = torch.finfo(torch.float16).min
"""With such a bias, a key's weight is exactly 0. That takes the scores to be far smaller.

For cuDNN's attention, torch turns a boolean mask into this number, whatever the dtype.
"""
HEADS = 1
QUERIES = 2
KEYS = 3


def is_true(value: Tensor) -> Tensor:
    return value


def is_not_hiding(bias: Tensor) -> Tensor:
    return ~(bias <= HIDING)


@dataclasses.dataclass(frozen=True)
class Condition:
    """A key shows only where ``test`` of a tensor holds."""

    node: fx.Node
    test: Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Order:
    """A key shows only where a number of its own compares so with one of the query's."""

    key: fx.Node
    compare: Callable[[Tensor, Tensor], Tensor]
    query: fx.Node


@dataclasses.dataclass(frozen=True)
class Sight:
    """One attention's mask, and its sizes.

    Attributes:
        is_soft: Whether a finite bias may do the hiding. A query from which that hides all keys,
            as left padding can, attends to those keys after all.
    """

    conditions: frozenset[Condition | Order]
    is_causal: bool
    is_soft: bool
    batch: Any
    queries: Any
    keys: Any


def _with_four_axes(value: Tensor) -> Tensor:
    """An axis that was expanded gets the size 1 again."""
    value = value[(None,) * (4 - value.ndim)]
    return value[tuple(slice(None) if stride else slice(1) for stride in value.stride())]


class View:
    """A `Sight` in one call. Its tensors broadcast to [batch, heads, queries, keys]."""

    def __init__(
        self, sight: Sight, values: Mapping[fx.Node, Tensor], batch: int, queries: int, keys: int
    ) -> None:
        self._batch = batch
        self._keys = keys
        self._masks: list[Tensor] = []
        self._orders: list[tuple[Tensor, Any, Tensor]] = []
        for one in sight.conditions:
            if isinstance(one, Condition):
                self._masks.append(one.test(_with_four_axes(values[one.node])))
            else:
                key, query = (_with_four_axes(values[node]) for node in (one.key, one.query))
                self._orders.append((key, one.compare, query))
        if sight.is_causal:
            key = torch.arange(keys, device="cpu").view(1, 1, 1, -1)
            query = torch.arange(queries, device="cpu").view(1, 1, -1, 1)
            self._orders.append((key, operator.le, query))
        self.has_blind_queries = False
        if sight.is_soft:
            self._may_be_blind = self._blind(queries)
            self.has_blind_queries = bool(self._may_be_blind.any())

    def _blind(self, queries: int) -> Tensor:
        """The queries for which no key is sure to show."""
        if not self._orders and all(mask.shape[QUERIES] == 1 for mask in self._masks):
            shown = torch.ones(self._batch, 1, 1, 1, dtype=torch.bool, device="cpu")
            for mask in self._masks:
                shown = shown & mask
            return ~shown.any(KEYS, keepdim=True).all(HEADS, keepdim=True)
        # Nearly every mask lets a token see itself, and padding on the right see the first token.
        sees_one = self._shows(torch.zeros(queries, dtype=torch.int64, device="cpu"))
        if queries == self._keys:
            sees_one = sees_one | self._shows(torch.arange(queries, device="cpu"))
        return ~sees_one.all(HEADS, keepdim=True)

    def _shows(self, own_keys: Tensor) -> Tensor:
        """Whether each query sees the one key that is named for it."""
        queries = torch.arange(len(own_keys), device="cpu")

        def picked(value: Tensor) -> Tensor:
            return value.expand(-1, -1, len(queries), self._keys)[..., queries, own_keys, None]

        shown = torch.ones(self._batch, 1, 1, 1, dtype=torch.bool, device="cpu")
        for mask in self._masks:
            shown = shown & picked(mask)
        for key, compare, query in self._orders:
            shown = shown & compare(picked(key), query)
        return shown

    def seen_by(self, flags: Tensor) -> Tensor:
        """The keys that some queries attend to. A blind one attends to its whole sequence."""
        shown = self.shown_to(flags)
        if not self.has_blind_queries:
            return shown
        asking = flags.view(self._batch, 1, -1, 1)
        has_one = (self._may_be_blind & asking).any(QUERIES)
        return shown | has_one.repeat_interleave(self._keys)

    def shown_to(self, flags: Tensor) -> Tensor:
        """The keys that pass each condition for one of some queries."""
        asking = flags.view(self._batch, 1, -1, 1)
        seen = asking.any(QUERIES, keepdim=True)
        for mask in self._masks:
            if mask.shape[QUERIES] > 1:
                mask = (mask & asking).any(QUERIES, keepdim=True)
            seen = seen & mask.any(HEADS, keepdim=True)
        for key, compare, query in self._orders:
            if compare in (operator.le, operator.lt):
                furthest = torch.where(asking, query, query.min()).amax(QUERIES, keepdim=True)
            else:
                furthest = torch.where(asking, query, query.max()).amin(QUERIES, keepdim=True)
            seen = seen & compare(key, furthest).any(HEADS, keepdim=True)
        return seen.expand(self._batch, 1, 1, self._keys).flatten()
