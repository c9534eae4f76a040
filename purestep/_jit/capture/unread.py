"""Leaving the parts of a call that a function never reads, such as file names, out of its graph."""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import optree

from purestep._jit.capture import causes
from purestep._tracing.context import TraceError
from purestep._values import tree
from purestep._values.carried import Attributes, Packed

Path = tuple[int, ...]
"""The number of the child at each level of ``(args, kwargs)``."""

CARRIED = "state/attributes"
ATTRIBUTED = "batch/attributes"
"""Keywords that a call is given for the attributes that its state carries, and those of tensors."""

_ARGUMENT_DEPTH = 2
_SEQUENCES = (optree.PyTreeKind.LIST, optree.PyTreeKind.TUPLE)
_BUILT_IN = (str, bytes, list, tuple, dict)


class WasRead(TraceError):
    """The traced code has looked at an `Unread` part."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = position


class Unread:
    """Stands in for a part of a call. It tells its class, and raises `WasRead` at any other use.

    The step's own code sees a plain leaf, so that it can copy a batch without reading it.
    """

    __slots__ = ("_kind", "_message", "_position")

    def __init__(self, position: int, kind: type, message: str) -> None:
        self._position = position
        self._kind = kind
        self._message = message

    def _read(self, *_: object, **__: object) -> Any:
        raise WasRead(
            self._position, self._message.replace("; ", f", and is read{causes.place()}; ")
        )

    def __getattr__(self, name: str) -> Any:
        is_missing = self._kind in _BUILT_IN and not hasattr(self._kind, name)
        if is_missing or name.startswith("__") or _is_asked_by_purestep():
            raise AttributeError(name)
        return self._read()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        if _is_asked_by_purestep():
            return Unread
        return self._kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(x for x in tree.leaves((args, kwargs)) if type(x) is cls)._read()

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = _read
    __str__ = __repr__ = __format__ = __fspath__ = __int__ = __float__ = __array__ = _read
    __len__ = __getitem__ = __setitem__ = __contains__ = __iter__ = __call__ = _read
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _read
    __mod__ = __matmul__ = __rmatmul__ = __or__ = __ror__ = __and__ = __reduce_ex__ = _read


def _is_asked_by_purestep() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "abc":  # on behalf of an isinstance
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module.startswith("purestep.") and not module.startswith("purestep.examples")


class Outline(NamedTuple):
    """The structure of a call's arguments, down to the parts that are not read.

    Attributes:
        unread: Which of its leaves are such parts.
        arguments: The arguments that have any: 0 and a position, or 1 and a keyword.
    """

    structure: optree.PyTreeSpec
    unread: tuple[int, ...]
    arguments: tuple[tuple[int, Any], ...]

    def examples_in(self, given: Any) -> tuple[int, ...]:
        return tuple([tree.count_examples(given[kind][key]) for kind, key in self.arguments])

    def counts_alike(self, given: Any) -> bool:
        """A step weighs a batch by its examples, so hiding parts must not change their number."""
        parts: list[Any] = self.structure.flatten_up_to(given)
        for at in self.unread:
            parts[at] = Unread(at, type(parts[at]), "")
        try:
            return self.examples_in(self.structure.unflatten(parts)) == self.examples_in(given)
        except WasRead:  # a class of the user's needs that part to give its items
            return False


class Part(NamedTuple):
    """A subtree of a call's arguments, and the positions of its leaves among all of theirs."""

    path: Path
    structure: optree.PyTreeSpec
    leaves: range

    def children(self) -> Iterator[Part]:
        start = self.leaves.start
        for number, child in enumerate(self.structure.children()):
            yield Part((*self.path, number), child, range(start, start + child.num_leaves))
            start += child.num_leaves


class Hiding:
    """Decides what to hide of one call's arguments. It shows more with each read that it hears of.

    Args:
        needed: Leaves that must be seen, and so must every container around them.
        bare: Leaves that nothing can stand in for, such as flags. Their containers can be hidden.
        unfit: Leaves that no graph can take, which stay hidden even if they are read.
    """

    def __init__(
        self,
        structure: optree.PyTreeSpec,
        needed: Collection[int],
        bare: Collection[int],
        unfit: Collection[int],
    ) -> None:
        self._whole = Part((), structure, range(structure.num_leaves))
        self._needed = set(needed)
        self._bare = bare
        self._unfit = unfit
        self._opened: dict[Path, Part] = {}
        self._hides_containers = True
        self.parts: list[Part] = []
        """The leaves of the latest `outline`."""

    def outline(self) -> Outline | None:
        """None if nothing is hidden."""
        self.parts = []
        structure = self._pruned(self._whole)
        unread = tuple(at for at, part in enumerate(self.parts) if self._is_hidden(part))
        paths: Any = structure.paths()
        holders = dict.fromkeys(paths[at][:_ARGUMENT_DEPTH] for at in unread)
        arguments = tuple(one for one in holders if one[1] not in (CARRIED, ATTRIBUTED))
        if not unread:
            return None
        return Outline(structure, unread, arguments)

    def _pruned(self, part: Part) -> optree.PyTreeSpec:
        """A part's structure, with a leaf in the place of each hidden part. It fills ``parts``."""
        is_ours = getattr(part.structure.type, "__module__", "").startswith("purestep.")
        if is_ours and part.structure.type not in (Attributes, Packed):
            self._needed.update(part.leaves)  # a state, or a part of one, is no part of a batch
        if part.structure.is_leaf() or self._is_hidden(part):
            self.parts.append(part)
            return optree.treespec_leaf()
        children = collections.deque(map(self._pruned, part.children()))
        level: Any = part.structure.one_level()
        if not children:
            return part.structure
        return level.transform(None, lambda _: children.popleft())

    def _is_hidden(self, part: Part) -> bool:
        if part.structure.is_leaf():
            at = part.leaves.start
            return at in self._unfit or not (at in self._needed or at in self._bare)
        # Of what has no leaves, such as None, only a list is likely to have some in the next call.
        is_empty = not part.leaves and part.structure.kind is not optree.PyTreeKind.LIST
        is_above_arguments = len(part.path) < _ARGUMENT_DEPTH
        if is_above_arguments or is_empty or part.structure.type in (Attributes, Packed):
            return False
        is_closed = self._hides_containers and part.path not in self._opened
        return is_closed and self._needed.isdisjoint(part.leaves)

    def show(self, position: int) -> bool:
        """Shows a part of the latest `outline`. False if it cannot be shown."""
        part = self.parts[position]
        if part.structure.is_leaf() and part.leaves.start in self._unfit:
            return False
        parent = self._opened.get(part.path[:-1])
        if parent is not None and parent.structure.kind in _SEQUENCES:
            self._needed.update(parent.leaves)  # code that reads one item mostly reads all
        elif part.structure.is_leaf():
            self._needed.update(part.leaves)
        self._opened[part.path] = part
        return True

    def show_containers(self, tensors: Collection[int]) -> None:
        """From now on it hides only single leaves, and none of ``tensors``."""
        self._hides_containers = False
        self._needed.update(tensors)

    def show_all(self) -> None:
        self.show_containers(self._whole.leaves)
