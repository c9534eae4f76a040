"""Noticing when Python values that a trace has frozen change."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import re
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from purestep import _torch
from purestep._tracing.cells import ABSENT, Cell, cells_in, described, equal

BUILT_IN = frozenset(vars(nn.Module()))
"""The attributes that every module has."""
_STANDARD_LIBRARY = re.escape(sysconfig.get_path("stdlib"))
_INSTALLED = re.compile(rf"^{_STANDARD_LIBRARY}|[/\\](site|dist)-packages[/\\]")


class _Variable(NamedTuple):
    name: str
    read: Callable[[], object]
    before: object


class _Glance:
    """Looks at all dicts and lists in one C loop, as the look is repeated on every call."""

    def __init__(self, cells: list[Cell]) -> None:
        plain = [cell.value for cell in cells if isinstance(cell.value, dict | list)]
        self._views = [value.values() if isinstance(value, dict) else value for value in plain]
        self._lengths = list(map(len, self._views))
        self._items = list(itertools.chain.from_iterable(self._views))
        self.others = [cell for cell in cells if not isinstance(cell.value, dict | list)]

    def is_same(self) -> bool:
        views, items = self._views, itertools.chain.from_iterable(self._views)
        return list(map(len, views)) == self._lengths and all(map(operator.is_, items, self._items))


class Snapshot:
    """Some variables, attributes and containers, with the values that they had."""

    def __init__(self) -> None:
        self._cells: list[Cell] = []
        self._variables: list[_Variable] = []
        self._seen: set[int] = set()
        self._glance: _Glance | None = None

    def _add_contents(self, label: str, value: object) -> None:
        cells = cells_in(label, value, self._seen)
        # A graph reads a tensor's values anew on each call.
        self._cells += (cell for cell in cells if not isinstance(cell.value, Tensor))

    def _add_attributes(self, label: str, owner: object, ignored: Collection[str] = ()) -> None:
        self._seen.add(id(owner))
        self._cells.append(Cell(label, vars(owner), ignored))
        for key, value in vars(owner).items():
            if key not in BUILT_IN:
                self._add_contents(f"{label}.{key}", value)

    def add_modules(self, label: str, modules: Iterable[tuple[str, Any]], *, lent: bool) -> None:
        """Watch what a forward pass can read. A step sets the tensors and mode of ``lent`` ones."""
        for prefix, module in list(modules):
            if id(module) in self._seen:
                continue
            name = f"{label}.{prefix}".rstrip(".")
            self._add_attributes(name, module, {"training"} if lent else ())
            if not lent:
                kinds = _torch.own_parameters, _torch.own_buffers, _torch.own_children
                stores = [own(module) for own in kinds]
                self._cells += (Cell(name, store) for store in stores if isinstance(store, dict))
            hooks: list[dict[Any, Any]] = list(_torch.own_hooks(module))
            self._cells += (Cell(f"the hooks of {name}", some) for some in hooks)
            self.add_function(inspect.getattr_static(type(module), "forward"))
            values = [value for some in (vars(module), *hooks) for value in some.values()]
            for function in filter(callable, values):
                self.add_function(function)

    def add_function(self, function: Any, label: str = "self") -> None:
        """Watch what a user's function reads from outside itself, and likewise its helpers."""
        if id(function) in self._seen or isinstance(function, type):
            return
        if isinstance(function, nn.Module):
            self.add_modules(label, function.named_modules(), lent=False)
        elif isinstance(function, functools.partial):
            self._add_contents("a partial's keywords", function.keywords)
            self.add_function(function.func)
        elif isinstance(function, types.MethodType):
            self.add_function(function.__self__)
            self.add_function(function.__func__)
        elif not isinstance(function, types.FunctionType):
            is_users = not type(function).__module__.startswith(("purestep.", "torch."))
            if is_users and isinstance(getattr(function, "__dict__", None), dict):
                self._add_attributes(label, function)
                self.add_function(inspect.getattr_static(type(function), "__call__", None))
        elif not _is_installed(function):
            self._seen.add(id(function))
            for name, read in variables(function):
                value = read()
                self._variables.append(_Variable(name, read, value))
                if callable(value):
                    self.add_function(value, name)
                else:
                    self._add_contents(name, value)

    def change(self) -> str | None:
        """What has changed, in words; None if nothing has."""
        for label, read, before in self._variables:
            now = read()
            if now is not before and not equal(now, before):
                return described(label, now, before)
        glance = self._glance if self._glance and self._glance.is_same() else None
        for cell in glance.others if glance else self._cells:
            if change := cell.change():
                return change
        self._glance = glance or _Glance(self._cells)
        return None

    def forget_changed(self) -> tuple[list[str], list[str]]:
        """Stop watching what has changed. Names the values, and the generators that have moved."""
        changed = [not equal(variable.read(), variable.before) for variable in self._variables]
        names = [variable.name for variable in itertools.compress(self._variables, changed)]
        self._variables = list(itertools.compress(self._variables, map(operator.not_, changed)))
        cells = [cell for cell in self._cells if cell.change()]
        self._cells = [cell for cell in self._cells if cell.undoable and cell not in cells]
        values = names + [cell.label for cell in cells if cell.undoable]
        return values, [cell.label for cell in cells if not cell.undoable]


def _is_installed(function: types.FunctionType) -> bool:
    module = function.__module__ or ""
    return bool(_INSTALLED.search(function.__code__.co_filename)) or module.startswith("purestep.")


def variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The name of each enclosed or global variable of a function, and a way to read it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, functools.partial(_read_cell, cell)
    for name in dict.fromkeys(_global_names(function.__code__)):
        value = function.__globals__.get(name, ABSENT)
        if value is not ABSENT and not isinstance(value, type | types.ModuleType):
            yield name, functools.partial(function.__globals__.get, name)


def _read_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)
