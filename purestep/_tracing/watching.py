"""Finding the Python values that a trace reads, and so freezes into its graph.

The search starts from the traced function, the step's modules and the globals that running lines
mention. It takes every item of a container, but an attribute or an enclosed variable only when a
line that mentions it is about to run. So a value is noted before the trace can change it, and what
the trace makes itself is never found.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import os
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from purestep import _torch
from purestep._tracing.cells import (
    ABSENT,
    LONGEST,
    PLAIN,
    Cell,
    Effect,
    leaf_cell,
    put_attribute,
    put_item,
)
from purestep._tracing.following import Names, Origin, names_by_line, origin, strings
from purestep._tracing.guards import GuardSet, Variable, attribute_of_item

BUILT_IN = frozenset(vars(nn.Module()))
"""The attributes that every module has."""
MOST_ITEMS = 20_000
"""In all long containers together, as each item costs some time on every call."""
_SHORT = 64
_MOST_GUESSES = 3
_REFLECTION = frozenset(
    "getattr hasattr vars __dict__ attrgetter asdict astuple replace copy deepcopy eval".split()  # noqa: SIM905
)
# Signs: that any attribute may be read, that any code may run, and that all of a value is read.
_ANY_NAME = object()
_ANY_CODE = object()
_WHOLE = object()
_CONTAINERS = (dict, list, set, collections.deque)
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, partial, property, staticmethod, classmethod),
    *(types.MethodType, types.BuiltinMethodType, types.MappingProxyType, type({}.values())),
)
_CODE = (types.FunctionType, types.ModuleType, type)
_MEMOIZED = type(functools.cache(len))
_BOOKKEEPING = ("purestep._module", "purestep._jit", "purestep._tracing", "logging")


class _Trail(NamedTuple):
    """How a value was reached.

    Attributes:
        is_users: Not through a library's own variables.
        guesses: How many attributes in a row led here that no line has mentioned.
        is_inside: Through the insides of purestep or torch, which matter only for what they hold.
    """

    label: str
    is_users: bool = True
    guesses: int = 0
    is_inside: bool = False

    def to(self, key: object) -> _Trail:
        if type(key) is str:
            return self._replace(label=f"{self.label}.{key}")
        if type(key) is int:
            return self._replace(label=f"{self.label}[{key}]")
        return self


class _Code(NamedTuple):
    code: types.CodeType
    scope: dict[str, Any]
    unread: dict[int, Names]


class Watcher:
    """Collects the ``guards`` of one trace. It is a `Listener`.

    Attributes:
        memoized: The functions under ``functools.cache`` that the trace may have called.
    """

    def __init__(self) -> None:
        self.guards = GuardSet()
        self._seen: dict[Hashable, object] = {}  # holds each, so that its id stays its own
        self._queue: collections.deque[tuple[_Trail, Any]] = collections.deque()
        self._heard: set[Hashable] = {"forward", "training", "__call__"}
        self._waiting: dict[Hashable, list[Callable[[], object]]] = collections.defaultdict(list)
        self._codes: dict[int, _Code] = {}
        self._classes: set[str] = set()
        self._owners: dict[int, type] = {}  # by the id of a class's namespace, which is read-only
        self._room = MOST_ITEMS
        self._measured: set[str] = set()
        self.memoized: list[Any] = []

    def add(self, label: str, value: object) -> None:
        self._reach(_Trail(label), value)
        self._search()

    def add_model(self, label: str, modules: Mapping[str, nn.Module]) -> None:
        """Modules whose tensors come from the state. Their own must stay free to be dropped."""
        for prefix, module in modules.items():
            trail = _Trail(f"{label}.{prefix}".rstrip("."))
            self.add(trail.label, module)
            self.guards.drop(id(_torch.own_buffers(module)))
            params = _torch.own_parameters(module)
            self.guards.drop(id(params))
            if not isinstance(params, dict):  # a scripted module's are in C++
                continue
            for key in params:
                hooks = trail._replace(label=f"the hooks of {trail.to(key).label}")
                read = partial(attribute_of_item, params, key, _torch.TENSOR_HOOKS, ABSENT)
                self._watch(hooks, (id(params), key), read)
        self._search()

    def modules(self) -> list[nn.Module]:
        return [value for value in self._seen.values() if issubclass(type(value), nn.Module)]  # type: ignore[misc]

    def close(self) -> None:
        """Lets go of all that the guards do not need."""
        for store in (self._seen, self._heard, self._waiting, self._codes, self._owners):
            store.clear()

    def on_call(self, frame: types.FrameType, whose: Origin) -> bool:
        code = frame.f_code
        known = self._codes.get(id(code))
        if known is not None:
            return bool(known.unread)
        if whose is not Origin.CORE:
            self._begin(code, frame.f_globals)
            if code.co_argcount and code.co_varnames[0] == "self":  # perhaps a part of the batch
                self._reach(_Trail("self"), type(frame.f_locals.get("self")))
        elif code.co_qualname.partition(".")[0] in self._classes:
            self._codes[id(code)] = _Code(code, {}, {})
            self._hear([code.co_name, *code.co_names, *strings(code.co_consts)])
        else:
            return False
        self._search()
        return whose is not Origin.CORE

    def on_line(self, code: types.CodeType, line: int | None) -> None:
        known = self._codes.get(id(code))
        if known and (line is None or line in known.unread):
            self._read(known, list(known.unread) if line is None else [line])
            self._search()

    def on_blindness(self) -> None:
        self._hear([_ANY_NAME, _ANY_CODE])
        self._search()

    def _when(self, sign: Hashable, action: Callable[[], object]) -> None:
        """Acts once a running line has given a sign, such as an attribute's name."""
        if sign in self._heard:
            action()
        else:
            self._waiting[sign].append(action)

    def _hear(self, signs: Iterable[Hashable]) -> None:
        for sign in signs:
            self._heard.add(sign)
            for action in self._waiting.pop(sign, ()):
                action()

    def _begin(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        if id(code) in self._codes:
            return
        known = _Code(code, scope, names_by_line(code))
        self._codes[id(code)] = known
        self._hear([code.co_name, id(code)])
        self._when(_ANY_CODE, lambda: self._read(known, list(known.unread)))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self._when(_ANY_CODE, partial(self._begin, inner, scope))

    def _read(self, known: _Code, lines: list[int]) -> None:
        """Watches the variables that some lines mention, and takes their attributes as signs."""
        scope = known.scope
        is_users = origin(known.scope.get("__name__")) is Origin.USER
        for names in filter(None, [known.unread.pop(line, None) for line in lines]):
            self._measured.update(names.measured)
            self._hear((_WHOLE, name) for name in names.used)
            mentioned = {*names.attributes, *names.variables}
            for name in names.variables + (names.attributes if "globals" in mentioned else []):
                if name in scope:
                    self._watch_item(_Trail(name, is_users), scope, name, scope[name])
            for name in names.imports:
                for full in (name, scope.get("__package__"), f"{scope.get('__package__')}.{name}"):
                    self._reach(_Trail(name, is_users), sys.modules.get(full))  # type: ignore[arg-type]
            if is_users and not mentioned.isdisjoint(("environ", "getenv")):
                for name in filter(str.isupper, names.attributes):
                    self._watch(_Trail(f"${name}"), name, partial(os.environ.get, name))
            self._hear(names.attributes)
            self._hear((id(known.code), name) for name in names.enclosed)
            if is_users and mentioned & _REFLECTION:  # it may read any attribute
                self._hear([_ANY_NAME])

    def _watch(self, trail: _Trail, place: Hashable, read: partial[Any], write: Any = None) -> None:
        value = read()
        self.guards.add(place, Variable(trail.label, read, value, write), trail.is_users)
        self._reach(trail, value)

    def _watch_length(self, trail: _Trail, value: Any, details: Any = None) -> None:
        guard = Variable(trail.label, partial(len, value), len(value), details=details)
        self.guards.add((id(value), len), guard, trail.is_users)

    def _writer(self, store: Any, key: str) -> Callable[[object], object]:
        if isinstance(store, dict):
            return partial(put_item, store, key)
        return partial(put_attribute, self._owners[id(store)], key)

    def _watch_item(self, trail: _Trail, store: Any, key: str, value: object) -> None:
        write = self._writer(store, key)
        guard = Variable(trail.label, partial(type(store).get, store, key, ABSENT), value, write)
        self.guards.add((id(store), key), guard, trail.is_users)
        if not trail.is_inside or issubclass(type(value), _CODE):
            self._reach(trail._replace(is_inside=False), value)

    def _reach(self, trail: _Trail, value: object) -> None:
        if type(value) not in PLAIN and not issubclass(type(value), Tensor):
            self._queue.append((trail, value))

    def _search(self) -> None:
        while self._queue:
            trail, value = self._queue.popleft()
            key = (id(value), trail.is_inside)
            if key not in self._seen:
                self._seen[key] = value
                # An object that cannot bear being looked at is left to the later re-traces.
                with contextlib.suppress(Exception):
                    self._visit(trail, value)

    def _visit(self, trail: _Trail, value: Any) -> None:
        kind = type(value)  # isinstance would ask the object
        whose = origin(kind.__module__)
        if kind is _MEMOIZED:
            self.memoized.append(value)
        if kind is types.FunctionType:
            self._visit_function(trail, value)
        elif whose is Origin.PURESTEP and not issubclass(kind, (*_CONTAINERS, tuple)):
            own = getattr(value, "__dict__", {})
            is_private = kind.__module__.startswith(_BOOKKEEPING)
            for part in [own.get("__wrapped__")] if is_private else own.values():
                self._reach(trail._replace(is_inside=True), part)
        elif trail.is_inside:
            if issubclass(kind, (*_CONTAINERS, *_WRAPPERS)) and not _is_long(value, LONGEST):
                for part in gc.get_referents(value):
                    self._reach(trail, part)
            elif issubclass(kind, nn.Module) or whose in (Origin.USER, Origin.INSTALLED):
                label = "model" if issubclass(kind, nn.Module) else kind.__name__
                self._reach(_Trail(label, trail.is_users), value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, types.ModuleType):
            whose = origin(vars(value).get("__name__"))
            trail = _Trail(trail.label, whose is Origin.USER, is_inside=whose is Origin.CORE)
            if whose is not Origin.PURESTEP:
                self._visit_namespace(trail, vars(value), can_grow=whose is Origin.USER)
        elif (cell := leaf_cell(trail.label, value, self._limit(trail))) is not None:
            self.guards.add(id(value), cell, trail.is_users)
        elif not kind.__module__.startswith(_BOOKKEEPING):
            self._visit_contents(trail, value)
            self._visit_object(trail, value)

    def _limit(self, trail: _Trail) -> int:
        return max(_SHORT, min(self._room, LONGEST) if trail.guesses else self._room)

    def _visit_function(self, trail: _Trail, function: Any) -> None:
        code = function.__code__
        whose = origin(function.__globals__.get("__name__"))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if whose in (Origin.CORE, Origin.PURESTEP):  # it may wrap a function of the user's
            for cell in cells.values():
                self._reach(trail._replace(is_inside=True), _contents(cell))
            return
        is_users = whose is Origin.USER
        name = function.__name__
        for key, cell in cells.items():
            ways = partial(_contents, cell), partial(setattr, cell, "cell_contents")
            self._when(
                (id(code), key), partial(self._watch, _Trail(key, is_users), id(cell), *ways)
            )
        for key in ("__code__", "__defaults__", "__kwdefaults__") if is_users else ():
            way = _Trail(name).to(key), (id(function), key), partial(getattr, function, key, None)
            if getattr(function, key) is not None:
                self._when(id(code), partial(self._watch, *way))
        self._visit_namespace(_Trail(name, is_users), vars(function), can_grow=False)
        self._when(_ANY_CODE, partial(self._begin, code, function.__globals__))

    def _visit_class(self, cls: type) -> None:
        whose = origin(cls.__module__)
        if whose is Origin.PURESTEP or cls is nn.Module or cls.__module__ == "builtins":
            return
        self._classes.add(cls.__name__)
        trail = _Trail(cls.__name__, whose is Origin.USER, is_inside=whose is Origin.CORE)
        namespace = vars(cls)
        self._owners[id(namespace)] = cls
        self._visit_namespace(trail, namespace, can_grow=whose is Origin.USER)
        for base in cls.__bases__:
            self._reach(_Trail(base.__name__), base)

    def _visit_contents(self, trail: _Trail, value: Any) -> None:
        kind = type(value)
        parts = []
        if issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
            name = trail.label.rpartition(".")[2]
            is_only_measured = name in self._measured and (_WHOLE, name) not in self._heard
            if is_only_measured and _is_long(value, _SHORT):  # such as a whole data set
                self._when((_WHOLE, name), partial(self._reach, trail, value))
            if _is_long(value, _SHORT if is_only_measured else self._limit(trail)):
                del self._seen[id(value), False]  # a surer trail may lead here too
                added = partial(_added_items, trail.label, value, len(value))
                return self._watch_length(trail, value, added)
            if len(value) > _SHORT:
                self._room -= len(value)
            if issubclass(kind, _CONTAINERS):
                self.guards.add(id(value), Cell(trail.label, value), trail.is_users)
            items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
            for key, item in items:
                if type(item) not in PLAIN:
                    self._reach(trail.to(key), item)
        elif issubclass(kind, _WRAPPERS):
            parts = [part for part in gc.get_referents(value) if type(part) is not types.ModuleType]
        elif issubclass(kind, weakref.ref):
            parts = [value()]
        elif kind is contextvars.ContextVar:
            self._watch(trail, id(value), partial(_current, value))
        for part in parts:
            self._reach(trail, part)

    def _visit_object(self, trail: _Trail, value: Any) -> None:
        kind = type(value)
        store = getattr(value, "__dict__", None)
        if kind.__module__ == "builtins" or kind in (collections.OrderedDict, partial):
            return
        own = [vars(cls) for cls in kind.__mro__ if origin(cls.__module__) is not Origin.CORE]
        self._reach(trail, kind)
        if own or issubclass(kind, nn.Module):
            self._watch(trail, (id(value), type), partial(type, value))
        for key, slot in (item for names in own for item in names.items()):
            if type(slot) is types.MemberDescriptorType:
                ways = partial(getattr, value, key, ABSENT), partial(setattr, value, key)
                watch = partial(self._watch, trail.to(key), (id(value), key), *ways)
                self._when(key, watch)
                self._when(_ANY_NAME, watch)
        if not isinstance(store, dict):
            return
        is_module = issubclass(kind, nn.Module)
        if kind.__module__.startswith("torch.") and not is_module:  # an operator has its caches
            trail = trail._replace(is_users=False)
        # A class with its own way to find attributes may take them from under other names.
        is_open = any("__getattr__" in names or "__getattribute__" in names for names in own)
        others = "forward" if is_open else _ANY_NAME  # the first is always heard
        self._visit_namespace(trail, store, BUILT_IN - {"training"} if is_module else (), others)
        if is_module:
            self._visit_module(trail, value)

    def _visit_module(self, trail: _Trail, module: nn.Module) -> None:
        trail = trail._replace(guesses=0)
        for own in (_torch.own_children, _torch.own_parameters, _torch.own_buffers):
            store = own(module)
            if isinstance(store, dict):
                self._reach(trail, store)
        for hooks in _torch.hooks_that_run(module):
            self._reach(trail._replace(label=f"the hooks of {trail.label}"), hooks)
        shared = partial(_users_hooks, _torch.shared_hooks())
        self._watch(_Trail("the hooks of all modules"), _users_hooks, shared)

    def _visit_namespace(
        self,
        trail: _Trail,
        store: Any,
        ignored: Iterable[str] = (),
        others: Hashable = None,
        can_grow: bool = True,
    ) -> None:
        """Each attribute waits for its name. Those that are not named wait for ``others``."""
        if can_grow:  # a new attribute may hide a class's, or take the place of a default
            added = partial(self._added_attributes, trail, store, set(store))
            label = f"the attributes of {trail.label}"
            self._watch_length(trail._replace(label=label), store, added)
        guesses = trail.guesses + 1
        for key, value in list(store.items()):
            if key not in ignored:
                watch = partial(self._watch_attribute, trail, store, key, value)
                self._when(key, partial(watch, 0))
                if others is not None and guesses <= _MOST_GUESSES:
                    self._when(others, partial(watch, guesses))

    def _added_attributes(self, trail: _Trail, store: Any, known: set[str]) -> list[Effect]:
        added = [key for key in store if key not in known and not key.startswith("__")]
        return [
            Effect(trail.to(key).label, ABSENT, store[key], self._writer(store, key))
            for key in added
        ]

    def _watch_attribute(
        self, owner: _Trail, store: Any, key: str, value: Any, guesses: int
    ) -> None:
        self._watch_item(owner.to(key)._replace(guesses=guesses), store, key, value)


def _users_hooks(stores: list[dict[int, Any]]) -> tuple[Any, ...]:
    """Not those of torch's own tools, such as its counter of operations, which only look."""
    if not any(stores):
        return ()
    hooks = (hook for store in stores for hook in store.values())
    return tuple(x for x in hooks if not getattr(x, "__module__", "").startswith("torch.utils."))


def _added_items(label: str, container: Any, length: int) -> list[Effect]:
    """Of a container that is too long to keep a copy of. New items are taken to be the last."""
    if isinstance(container, dict):
        added = list(container.items())[length:]
        return [Effect(label, ABSENT, x, partial(put_item, container, key)) for key, x in added]
    now = list(container)
    cell = Cell(label, container)
    return [effect._replace(old=now[:length]) for effect in cell.effects()]


def _is_long(value: Any, limit: int) -> bool:
    return issubclass(type(value), (*_CONTAINERS, tuple, frozenset)) and len(value) > limit


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT


def _current(variable: contextvars.ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The name of each enclosed or global variable of a function, and a way to read it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, partial(_contents, cell)
    for name in dict.fromkeys(_global_names(function.__code__)):
        if name in function.__globals__:
            yield name, partial(function.__globals__.get, name)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (name for names in names_by_line(code).values() for name in names.variables)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)
