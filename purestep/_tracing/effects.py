"""What traced code has done to Python values outside it, which a graph by itself would not do."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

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
