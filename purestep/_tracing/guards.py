"""Python values that a graph has frozen, and the look on each call at whether they still hold."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

from torch import Tensor

from purestep._tracing.cells import Cell, described, equal


class Variable(NamedTuple):
    """Anything that holds one value: a variable, an attribute, or an object's type."""

    label: str
    read: functools.partial[Any]
    before: object
    write: Callable[[object], object] | None = None

    @property
    def undoable(self) -> bool:
        return True

    def change(self) -> str | None:
        now = self.read()
        return None if equal(now, self.before) else described(self.label, now, self.before)

    def restore(self) -> None:
        if self.write is not None:
            self.write(self.before)


Guard = Variable | Cell


def _views(value: Any) -> list[Collection[Any]]:
    """Live views of a container. A subclass of dict may give values() a meaning of its own."""
    if not isinstance(value, dict):
        return [value]
    kind: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    return [kind.values(value), kind.keys(value)]


def attribute_of_item(store: dict[str, Any], key: str, name: str, default: object) -> object:
    """A way to read an attribute of an object that must stay free to be dropped."""
    return getattr(store.get(key), name, default)


class _Glance:
    """Looks at all the guards in a few of C's loops, as the look is repeated on every call."""

    def __init__(self, guards: Collection[Guard]) -> None:
        groups: dict[Any, list[Variable]] = collections.defaultdict(list)
        for guard in guards:
            if isinstance(guard, Variable):
                groups[guard.read.func].append(guard)
        self._indirect = _columns(indirect := groups.pop(attribute_of_item, []))
        self._variables = list(chain(indirect, *groups.values()))
        self._values = [variable.before for variable in self._variables]
        # The arguments of a `map` for each way to read: a partial each would take twice as long.
        self._reads = [(read, *_columns(some)) for read, some in groups.items()]
        cells = [guard for guard in guards if isinstance(guard, Cell)]
        self._others = [cell for cell in cells if not isinstance(cell.value, dict | list)]
        plain = [cell.value for cell in cells if isinstance(cell.value, dict | list)]
        self._empty = [value for value in plain if not value]
        self._views = [view for value in plain if value for view in _views(value)]
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def is_same(self) -> bool:
        if any(self._empty) or list(map(len, self._views)) != self._lengths:
            return False
        if not all(map(operator.is_, chain.from_iterable(self._views), self._items)):
            return False
        stores, keys, names, defaults = self._indirect
        values = chain(
            map(getattr, map(dict.get, stores, keys), names, defaults), *starmap(map, self._reads)
        )
        rebound = compress(self._variables, map(operator.is_not, values, self._values))
        suspects: Iterable[Guard] = chain(rebound, self._others)
        for guard in suspects:  # noqa: SIM110  # a generator would take longer
            if guard.change():
                return False
        return True


def _columns(variables: list[Variable]) -> list[tuple[Any, ...]]:
    return list(zip(*(one.read.args for one in variables), strict=True)) or [()] * 4


def _is_overwritten(guard: Guard) -> bool:
    pairs = [(guard.read(), guard.before)] if isinstance(guard, Variable) else guard.kept_items()
    return any(
        (type(old) in (int, float) or isinstance(old, Tensor)) and not equal(new, old)
        for new, old in pairs
    )


class Guards:
    """Some variables, attributes and containers, with the values that they had."""

    def __init__(self) -> None:
        self._guards: dict[Hashable, Guard] = {}
        self._users: set[Hashable] = set()
        self._glance: _Glance | None = None

    def add(self, place: Hashable, guard: Guard, is_users: bool) -> None:
        """The first guard of a place stays. What a library does to its own is never reported."""
        self._guards.setdefault(place, guard)
        if is_users:
            self._users.add(place)

    def drop(self, place: Hashable) -> None:
        self._guards.pop(place, None)

    def change(self) -> str | None:
        """What has changed, in words; None if nothing has."""
        try:
            if self._glance is not None and self._glance.is_same():
                return None
            change = next(filter(None, (guard.change() for guard in self._guards.values())), None)
        except RuntimeError:  # another thread resized a dict meanwhile
            return "a container changed"
        if change is None:
            self._glance = _Glance(self._guards.values())
        return change

    def overwritten(self) -> list[str]:
        """The user's numbers and tensors that were replaced: a counter, but not a cache."""
        guards = (guard for place, guard in self._guards.items() if place in self._users)
        return list(dict.fromkeys(guard.label for guard in guards if _is_overwritten(guard)))

    def forget_changed(self, undo: bool = False) -> tuple[list[str], list[str]]:
        """Stop watching what has changed. Names the values, and the generators that have moved."""
        changed = {place: guard for place, guard in self._guards.items() if guard.change()}
        self._guards = {p: g for p, g in self._guards.items() if g.undoable and p not in changed}
        users = [guard for place, guard in changed.items() if place in self._users]
        values = [guard for guard in users if guard.undoable]
        for guard in values if undo else ():
            guard.restore()
        moved = [guard.label for guard in users if not guard.undoable]
        return list(dict.fromkeys(guard.label for guard in values)), moved
