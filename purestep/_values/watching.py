"""Noticing when Python values that a trace has frozen change."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import operator
import sysconfig
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from purestep._values import tree

LONGEST_WATCHED = 1000
_PLAIN = (int, float, bool, str, type(None))
_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
_ABSENT = object()


def _equal(now: object, before: object) -> bool:
    if type(now) is type(before) and isinstance(now, tuple) and isinstance(before, tuple):
        return len(now) == len(before) and all(map(_equal, now, before))
    return now is before or (
        type(now) is type(before) and isinstance(now, _PLAIN) and now == before
    )


class Snapshot:
    """Some variables, attributes and containers, with the values that they had."""

    def __init__(self) -> None:
        self._containers: list[tuple[str, Any, Any, Collection[str]]] = []
        self._variables: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()

    def add_container(self, label: str, value: Any, ignored: Collection[str] = ()) -> bool:
        new = id(value) not in self._seen and len(value) <= LONGEST_WATCHED
        if new:
            self._seen.add(id(value))
            self._containers.append((label, value, copy.copy(value), ignored))
        return new

    def add_attributes(
        self,
        label: str,
        attributes: dict[str, Any],
        ignored: Collection[str] = (),
        unopened: Collection[str] = (),
    ) -> None:
        if self.add_container(label, attributes, ignored):
            for key, value in attributes.items():
                if key not in unopened:
                    self._add_contents(f"{label}.{key}", value, depth=1)

    def _add_contents(self, label: str, value: object, depth: int) -> None:
        """Watch inside a list, a dict, or an object such as a configuration."""
        if isinstance(value, Tensor | nn.Module | type | types.ModuleType) or depth > 3:
            return
        if not isinstance(value, list | dict):
            own = getattr(value, "__dict__", None)
            if type(value).__module__.startswith(("purestep.", "logging")) or callable(value):
                return
            value = own
        if isinstance(value, list | dict) and self.add_container(label, value):
            items = value.items() if isinstance(value, dict) else ()
            for key, item in items:
                self._add_contents(f"{label}.{key}", item, depth + 1)

    def add_function(self, function: Any) -> None:
        """Watch what a user's function reads from outside itself, and likewise its helpers."""
        if id(function) in self._seen:
            return
        if isinstance(function, functools.partial):
            self._add_contents("a partial's keywords", function.keywords, depth=1)
            self.add_function(function.func)
        elif isinstance(function, types.MethodType):
            self._add_object("self", function.__self__)
            self.add_function(function.__func__)
        elif not isinstance(function, types.FunctionType):
            if not isinstance(function, type) and not type(function).__module__.startswith(
                "purestep."
            ):
                self._add_object(type(function).__name__, function)
        elif not _is_installed(function):
            self._seen.add(id(function))
            for name, read in variables(function):
                value = read()
                self._variables.append((name, read, value))
                if callable(value) and not isinstance(value, nn.Module):
                    self.add_function(value)
                else:
                    self._add_contents(name, value, depth=1)

    def _add_object(self, label: str, value: object) -> None:
        if isinstance(getattr(value, "__dict__", None), dict):
            self.add_attributes(label, vars(value), ignored={"training"})
        call = inspect.getattr_static(type(value), "forward", None) or type(value).__call__
        if isinstance(call, types.FunctionType):
            self.add_function(call)

    def change(self) -> str | None:
        for label, read, before in self._variables:
            now = read()
            if now is not before and not _equal(now, before):
                return _described(label, now, before)
        for label, now, before, ignored in self._containers:
            # The common case, without a Python loop.
            if len(now) == len(before) and all(map(operator.is_, _values(now), _values(before))):
                continue
            if change := _container_change(label, now, before, ignored):
                return change
            before.clear()  # equal, so the next look can be the quick one
            (before.update if isinstance(before, dict) else before.extend)(now)
        return None

    def forget_changed(self) -> list[str]:
        """Stop watching the values that have changed, and name them."""
        moved = [v for v in self._variables if not _equal(v[1](), v[2])]
        containers = [c for c in self._containers if _container_change(*c)]
        changed = {id(entry) for entry in (*moved, *containers)}
        self._variables = [v for v in self._variables if id(v) not in changed]
        self._containers = [c for c in self._containers if id(c) not in changed]
        return [entry[0] for entry in moved] + [entry[0] for entry in containers]


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _container_change(label: str, now: Any, before: Any, ignored: Collection[str]) -> str | None:
    if isinstance(now, list):
        now, before = dict(enumerate(now)), dict(enumerate(before))
    for key in {**before, **now}:
        new, old = now.get(key, _ABSENT), before.get(key, _ABSENT)
        if key not in ignored and not _equal(new, old):
            return _described(f"{label}.{key}" if isinstance(key, str) else label, new, old)
    return None


def _described(label: str, now: object, before: object) -> str:
    if isinstance(now, _PLAIN) and isinstance(before, _PLAIN):
        return f"{label} changed from {tree.describe(before)} to {tree.describe(now)}"
    return f"{label} changed"


def _is_installed(function: types.FunctionType) -> bool:
    module = function.__module__ or ""
    return function.__code__.co_filename.startswith(_INSTALLED) or module.startswith("purestep.")


def variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The name of each enclosed or global variable of a function, and a way to read it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, functools.partial(_read_cell, cell)
    for name in dict.fromkeys(_global_names(function.__code__)):
        value = function.__globals__.get(name, _ABSENT)
        if value is not _ABSENT and not isinstance(value, type | types.ModuleType):
            yield name, functools.partial(function.__globals__.get, name)


def _read_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)
