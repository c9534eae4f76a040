"""Mutable Python objects, each with a copy of what it held at one moment."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from purestep import _torch
from purestep._values import tree

ABSENT = object()
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_NOT_DATA = (type, types.ModuleType, types.FunctionType, nn.Module, Tensor)
_DEEPEST = 5


class Effect(NamedTuple):
    """One place whose value has changed.

    Attributes:
        old: `ABSENT` for a new item or attribute. Of a list or a set, a copy.
        write: Puts a value in the place, or with `ABSENT` empties it.
        is_users: False for a library's own variable.
    """

    label: str
    old: Any
    new: Any
    write: Callable[[Any], object]
    is_users: bool = True

    @property
    def fills(self) -> bool:
        """Whether the place was empty, as a cache is at its first use."""
        return self.old is ABSENT or self.old is None


def undo(effects: Iterable[Effect]) -> None:
    for effect in reversed(list(effects)):
        effect.write(effect.old)


def contents(value: object, depth: int = _DEEPEST) -> Iterator[Any]:
    """A value, and what its containers and plain objects hold."""
    yield value
    kind = type(value)  # isinstance would ask the object
    if not depth or issubclass(kind, _NOT_DATA):
        return
    is_object = "__dict__" in dir(kind) and not issubclass(kind, _CONTAINERS)
    parts = gc.get_referents(value) if issubclass(kind, _CONTAINERS) or is_object else ()
    for part in parts:
        yield from contents(part, depth - 1)


LONGEST = 1000
PLAIN = (int, float, bool, str, type(None))
_SOURCES = (Tensor, np.random.Generator, np.random.RandomState, random.Random, itertools.count)
_ITERATORS: Any = (types.GeneratorType, type(iter([])), type(iter(())), type(iter(range(0))))


def equal(now: object, before: object) -> bool:
    if type(now) is type(before) and isinstance(now, tuple) and isinstance(before, tuple):
        return len(now) == len(before) and all(map(equal, now, before))
    return now is before or (type(now) is type(before) and isinstance(now, PLAIN) and now == before)


def described(label: str, now: object, before: object) -> str:
    if isinstance(now, PLAIN) and isinstance(before, PLAIN):
        return f"{label} changed from {tree.describe(before)} to {tree.describe(now)}"
    return f"{label} changed"


def identical(now: Collection[Any], before: Collection[Any]) -> bool:
    """Whether two containers hold the very same objects, without a Python loop."""
    if isinstance(now, dict) and isinstance(before, dict):
        now = [*now, *now.values()]
        before = [*before, *before.values()]
    return len(now) == len(before) and all(map(operator.is_, now, before))


class Cell:
    """A dict, list, deque or set."""

    undoable = True
    """False for a thing that is meant to move on, such as a random generator."""

    def __init__(self, label: str, value: Any, ignored: Collection[str] = ()) -> None:
        self.label = label
        self.value = value
        self._ignored = ignored
        self.remember()

    def remember(self) -> None:
        # A subclass of dict may give get() and [] a meaning of its own.
        value = self.value
        self._before: Any = dict(value.items()) if isinstance(value, dict) else copy.copy(value)

    def change(self) -> str | None:
        now = self.value
        before = self._before
        if isinstance(now, set):
            if now == before:
                return None
            return f"{self.label} changed"
        if identical(now, before):
            return None
        if isinstance(now, dict):
            now = dict(now.items())
            if now.keys() == before.keys() and list(now) != list(before):
                return f"{self.label} changed its order"
        else:
            now = dict(enumerate(now))
            before = dict(enumerate(before))
        for key in {**before, **now}:
            new = now.get(key, ABSENT)
            old = before.get(key, ABSENT)
            if key not in self._ignored and not equal(new, old):
                label = f"{self.label}.{key}" if isinstance(key, str) else self.label
                return described(label, new, old)
        self.remember()  # equal, so the next look can be the quick one
        return None

    def effects(self) -> list[Effect]:
        """What has changed: of a dict each item, and of any other container all of it."""
        if not isinstance(self.value, dict):
            return [Effect(self.label, self._before, copy.copy(self.value), self._fill)]
        now = dict(self.value.items())
        found = []
        for key in {**self._before, **now}:
            old = self._before.get(key, ABSENT)
            new = now.get(key, ABSENT)
            if not equal(new, old):
                label = f"{self.label}.{key}" if isinstance(key, str) else self.label
                found.append(Effect(label, old, new, functools.partial(put_item, self.value, key)))
        return found

    def restore(self) -> None:
        self._fill(self._before)

    def _fill(self, items: Any) -> None:
        self.value.clear()
        if isinstance(self.value, dict | set):
            self.value.update(items)
        else:
            self.value.extend(items)


def put_item(store: Any, key: object, value: object) -> None:
    if value is ABSENT:
        store.pop(key, None)
    else:
        store[key] = value


def put_attribute(owner: object, name: str, value: object) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class _Array(Cell):
    def change(self) -> str | None:
        if self.value.tobytes() == self._before.tobytes():
            return None
        return f"{self.label} changed"

    def _fill(self, items: Any) -> None:
        self.value[...] = items


class _Source(Cell):
    """A random generator, a counter, or a tensor that is neither parameter nor buffer."""

    undoable = False

    def _position(self) -> Any:
        value = self.value
        if isinstance(value, Tensor):
            return _torch.version(value)
        if isinstance(value, np.random.Generator):
            return pickle.dumps(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return pickle.dumps(value.get_state())
        if type(value) is random.Random:
            return value.getstate()
        return repr(value)

    def restore(self) -> None:
        """Winds a random generator back. A counter and a generator function cannot be."""
        value = self.value
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = pickle.loads(self._before)
        elif isinstance(value, np.random.RandomState):
            value.set_state(pickle.loads(self._before))
        elif type(value) is random.Random:
            value.setstate(self._before)

    def remember(self) -> None:
        self._before = self._position()

    def change(self) -> str | None:
        if self._position() == self._before:
            return None
        return f"{self.label} moved on"


class _Iterator(_Source):
    def _position(self) -> object:
        if not isinstance(self.value, types.GeneratorType):
            return operator.length_hint(self.value)
        frame = self.value.gi_frame
        return frame and (frame.f_lasti, *map(id, frame.f_locals.values()))

    def restore(self) -> None:
        if isinstance(self.value, types.GeneratorType):
            return
        _, (items,), *_ = self.value.__reduce__()
        if items:  # an iterator that has run out has dropped them
            self.value.__setstate__(len(items) - self._before)


def leaf_cell(label: str, value: Any, longest: int) -> Cell | None:
    """The cell of an array, a random generator or an iterator."""
    kind = type(value)
    if issubclass(kind, _SOURCES):
        return _Source(label, value)
    if issubclass(kind, np.ndarray):
        return _Array(label, value) if value.size <= 16 * longest else None  # bytes are quick
    if kind not in _ITERATORS:
        return None
    return _Iterator(label, value)
