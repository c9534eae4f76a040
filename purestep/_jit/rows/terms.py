"""Sets of rows, as formulas that the host works out from each call's batch.

A set is a flat vector of flags. For tokens it has batch × length of them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit.rows.sight import Sight, View

FEWEST_ROWS = 2
"""Kernels for a dynamic size do not take 0 or 1."""


@dataclasses.dataclass(frozen=True)
class TokenSlice:
    """A slice of each sequence's tokens, as in ``logits[:, :-1]``."""

    batch: Any
    length: Any
    start: int | None
    end: int | None
    step: int | None

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.end, self.step)


class Term:
    def flags(self, host: Host) -> Tensor:
        raise NotImplementedError


Rows = frozenset[Term]
"""The union of some terms."""


@dataclasses.dataclass(frozen=True)
class Test(Term):
    """Where a tensor that the host knows passes a comparison. It varies only along ``axes``."""

    node: fx.Node
    axes: tuple[int, ...]
    compare: Callable[[Tensor, int], Tensor]
    number: int

    def flags(self, host: Host) -> Tensor:
        value = host.values[self.node]
        index = tuple(slice(None) if axis in self.axes else 0 for axis in range(value.ndim))
        return self.compare(value[index], self.number).flatten()


@dataclasses.dataclass(frozen=True)
class Every(Term):
    """Where several tests all pass, as for a loss on each token that is then masked."""

    tests: frozenset[Test]

    def flags(self, host: Host) -> Tensor:
        return torch.stack([test.flags(host) for test in self.tests]).all(0)


def tests_in(rows: Rows) -> frozenset[Test]:
    """Those that all pass in just these rows, or none if the rows are of another kind."""
    term, *others = rows
    if others or not isinstance(term, Test | Every):
        return frozenset()
    if isinstance(term, Every):
        return term.tests
    return frozenset([term])


@dataclasses.dataclass(frozen=True)
class Spread(Term):
    """Some rows of a cut, or with None all of them, among all tokens."""

    cut: TokenSlice
    rows: Rows | None

    def flags(self, host: Host) -> Tensor:
        batch, length = host.numbers(self.cut.batch, self.cut.length)
        flags = torch.zeros(batch, length, dtype=torch.bool, device="cpu")
        part = host.flags(self.rows).view(batch, -1) if self.rows is not None else True
        flags[:, self.cut.tokens] = part
        return flags.flatten()


@dataclasses.dataclass(frozen=True)
class Queries(Term):
    """All of an attention's queries. It marks the axes whose rows would narrow the `Keys`."""

    sight: Sight

    def flags(self, host: Host) -> Tensor:
        count = math.prod(host.numbers(self.sight.batch, self.sight.queries))
        return torch.ones(count, dtype=torch.bool, device="cpu")


@dataclasses.dataclass(frozen=True)
class Keys(Term):
    """The keys that some queries see, or with None that any does."""

    sight: Sight
    rows: Rows | None

    def flags(self, host: Host) -> Tensor:
        asking = host.flags(self.rows or frozenset([Queries(self.sight)]))
        return host.view(self.sight).seen_by(asking)


@dataclasses.dataclass(frozen=True)
class Closure(Term):
    """All that the union's rows see in self-attention, and all that those see in turn.

    To add it twice changes nothing. So all inner layers get one set, and their regions stay equal.
    """

    sight: Sight


def nodes_in(term: Any) -> Iterator[fx.Node]:
    """Those whose values the host needs for some rows."""
    if isinstance(term, fx.Node):
        yield term
    elif isinstance(term, tuple | frozenset):
        for part in term:
            yield from nodes_in(part)
    elif dataclasses.is_dataclass(term):
        yield from nodes_in(tuple(vars(term).values()))


def same_count(rows: Rows) -> Rows:
    """The rows of a cut are as many among all tokens, and in the same order."""
    term, *others = rows
    if not others and isinstance(term, Spread) and term.rows is not None:
        return same_count(term.rows)
    return rows


_DIGITS = 5
"""The binary digits that a round count has before its zeros. It adds 2% of rows, on average."""


class Host:
    """The rows of one call, and the indices that its packed graph takes.

    A set is filled up with dead rows until it has `FEWEST_ROWS`, and until its count is round:
    with ``buckets``, a multiple of that fraction of all rows. The graph computes those like any
    other, so each of the sets ``in_use`` also gets all rows of those that it contains.
    """

    def __init__(
        self,
        values: Mapping[fx.Node, Tensor],
        sizes: Mapping[Any, int],
        in_use: Collection[Rows],
        buckets: int | None,
        fills: bool = True,
    ) -> None:
        self.values = values
        self._sizes = sizes
        self._in_use = in_use
        self._buckets = buckets
        self._fills = fills
        self._views: dict[Sight, View] = {}
        self._flags: dict[Rows, Tensor] = {}
        self._indices: dict[Rows, Tensor] = {}

    def numbers(self, *sizes: Any) -> list[int]:
        return [_torch.evaluate(size, self._sizes) for size in sizes]

    def view(self, sight: Sight) -> View:
        if sight not in self._views:
            shape = self.numbers(sight.batch, sight.queries, sight.keys)
            self._views[sight] = View(sight, self.values, *shape)
        return self._views[sight]

    def flags(self, rows: Rows) -> Tensor:
        if rows not in self._flags:
            parts = [term.flags(self) for term in rows if type(term) is not Closure]
            parts += [self.flags(fewer) for fewer in self._in_use if fewer < rows]
            views = [self.view(term.sight) for term in rows if type(term) is Closure]
            flags = torch.stack(parts).any(0)
            if self._fills:
                self._flags[rows] = self._filled(rows, flags, views)
            else:
                self._flags[rows] = _closed(flags, [view.seen_by for view in views])
        return self._flags[rows]

    def _filled(self, rows: Rows, flags: Tensor, views: list[View]) -> Tensor:
        # A blind query brings its whole sequence. One that only fills up must not, or each round
        # count would be overshot. It attends to itself among others, so it stays finite.
        if any(view.has_blind_queries for view in views):
            flags = flags | self._without_filling.flags(rows)
        looks = [view.shown_to for view in views]
        flags = _closed(flags, looks)
        missing = self._missing(rows, flags)
        while missing:
            flags = _closed(_with_more(flags, missing, bool(views)), looks)
            missing = self._missing(rows, flags)
        return flags

    @functools.cached_property
    def _without_filling(self) -> Host:
        other = Host(self.values, self._sizes, self._in_use, None, fills=False)
        other._views = self._views
        return other

    def _missing(self, rows: Rows, flags: Tensor) -> int:
        """How many dead rows would make the count round."""
        count = int(flags.sum())
        wanted = max(count, FEWEST_ROWS)
        follows_the_data = any(nodes_in(rows))
        if follows_the_data and same_count(rows) == rows:
            # oneDNN builds and keeps kernels for each count, so a CPU too should meet few.
            bucket = 1 << max(wanted.bit_length() - _DIGITS, 0)
            if self._buckets:
                bucket = math.ceil(len(flags) / self._buckets)
            wanted = math.ceil(wanted / bucket) * bucket
        return min(wanted, len(flags)) - count

    def index(self, rows: Rows) -> Tensor:
        if rows not in self._indices:
            self._indices[rows] = self.flags(rows).nonzero().flatten()
        return self._indices[rows]

    def coordinates(self, rows: Rows, size: Any, stride: Any) -> Tensor:
        """Each row's place along one axis."""
        size, stride = self.numbers(size, stride)
        return self.index(rows) // stride % size

    def places(
        self, source: Rows, target: Rows | None, cut: TokenSlice | None, pastes: bool
    ) -> Tensor:
        """Where each of the target's rows lies among the packed source's, or -1.

        The target is a ``cut`` of the source's tokens; or, if it ``pastes``, the other way round.
        """
        flags = self.flags(source)
        found = torch.where(flags, flags.cumsum(0) - 1, -1)
        if cut is not None:
            batch, length = self.numbers(cut.batch, cut.length)
            part = found.view(batch, -1)
            if pastes:
                found = part.new_full((batch, length), -1)
                found[:, cut.tokens] = part
            else:
                found = part[:, cut.tokens]
        if target is None:
            return found.flatten()
        return found.flatten()[self.index(target)]


def _with_more(flags: Tensor, count: int, are_closed: bool) -> Tensor:
    """Adds those dead rows that are likely to bring the fewest others with them."""
    dead = (~flags).nonzero().flatten()
    if not are_closed and flags.any():  # those just before a live row, such as a prompt's
        live = flags.nonzero().flatten()
        following = live[torch.searchsorted(live, dead) % len(live)]
        dead = dead[((following - dead) % len(flags)).argsort(stable=True)]
    return flags.index_fill(0, dead[:count], True)


def _closed(flags: Tensor, looks: Collection[Callable[[Tensor], Tensor]]) -> Tensor:
    """With all the rows that these see, and that those see in turn."""
    while looks:
        more = torch.stack([flags, *(look(flags) for look in looks)]).any(0)
        if more.equal(flags):
            break
        flags = more
    return flags
