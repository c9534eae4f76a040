"""Python values that a graph has frozen, and the look on each call at whether they still hold."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

from purestep._tracing.cells import Cell, Effect, described, equal


def _cannot_write(value: object) -> None:
    """For a place that nothing can be put back into, such as an object's type."""


class Variable(NamedTuple):
    """Anything that holds one value: a variable, an attribute, or an object's type.

    Attributes:
        details: For the length of a container, gives the effects behind a change of it.
    """

    label: str
    read: functools.partial[Any]
    before: object
    write: Callable[[object], object] | None = None
    details: Callable[[], list[Effect]] | None = None

    @property
    def undoable(self) -> bool:
        return True

    def change(self) -> str | None:
        now = self.read()
        if equal(now, self.before):
            return None
        return described(self.label, now, self.before)

    def effects(self) -> list[Effect]:
        if self.details is not None:
            return self.details()
        return [Effect(self.label, self.before, self.read(), self.write or _cannot_write)]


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
        indirect = groups.pop(attribute_of_item, [])
        self._indirect = _columns(indirect)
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


class GuardSet:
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

    def look_again(self, containers: Collection[int]) -> None:
        """Takes what some containers hold now, by their ids, for what they have always held."""
        for place, guard in list(self._guards.items()):
            owner = place[0] if isinstance(place, tuple) else place
            if owner in containers and isinstance(guard, Variable):
                self._guards[place] = guard._replace(before=guard.read())
            elif owner in containers and isinstance(guard, Cell):
                guard.remember()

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

    def take_effects(self) -> tuple[list[Effect], list[str]]:
        """Stops watching what has changed, and gives the changes.

        It also names the user's generators that have moved, and winds them back where it can.
        """
        effects: list[Effect] = []
        moved: list[str] = []
        for place, guard in list(self._guards.items()):
            is_users = place in self._users
            has_changed = guard.change() is not None
            if has_changed or not guard.undoable:
                del self._guards[place]
            if has_changed and guard.undoable:
                effects += [effect._replace(is_users=is_users) for effect in guard.effects()]
            elif has_changed and is_users and isinstance(guard, Cell):
                moved.append(guard.label)
                guard.restore()
        return effects, moved
