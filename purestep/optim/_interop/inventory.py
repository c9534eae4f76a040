"""All that an optimizer object holds, as flat entries, and the way back from those.

An entry is a short list that JSON can hold, such as ``["int", 3]`` or ``["list", type]``. Its path
has the keys that lead to it: ``"@name"`` for a parameter, ``"#name"`` for a parameter's ``id``, and
the ``repr`` of any other key.
"""

from __future__ import annotations

import ast
import collections
import enum
import functools
import inspect
import random
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Path = tuple[str, ...]
Entry = Any
STATE = repr("state")
SMALL = 16  # a tensor of so few elements can be written into its entry
NUMBERS: dict[str, type] = {"bool": bool, "int": int, "float": float}
_ON_PARAMS = "attributes of parameters"
_NAMED_BY_REPR = (torch.dtype, torch.device, torch.memory_format, enum.Enum, range, slice, bytes)
_CODE = (type, functools.partial, weakref.ref, type(torch))


class UnstorableError(Exception):
    """Why an optimizer's memory does not fit a state, as the end of a sentence."""


class Notes(NamedTuple):
    """How an optimizer differs from a new one. An entry of None was removed."""

    entries: dict[Path, Entry]
    tensors: dict[Path, Tensor]


def label(value: Any) -> str:
    """A name for something that is not stored, which is the same in every process."""
    if isinstance(value, _NAMED_BY_REPR):
        return repr(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"


_COMMON = {
    label(value): value
    for value in (
        *(dict, list, tuple, set, frozenset, int, float, torch.Size),
        *(collections.deque, collections.OrderedDict, collections.defaultdict),
        *(value for value in vars(torch).values() if isinstance(value, torch.dtype)),
    )
}


def owner(path: Path) -> str | None:
    """The parameter that a path is filed under."""
    return next((key[1:] for key in path if key[0] in "@#"), None)


def is_direct(path: Path) -> bool:
    """Whether it is ``optimizer.state[param][key]``, where torch's own optimizers keep all."""
    return len(path) == 3 and path[0] == STATE and path[1][0] == "@" and path[2][0] == "'"


def spelled(path: Path) -> str:
    return "optimizer." + path[0].strip("'") + "".join(f"[{k.lstrip('@#')}]" for k in path[1:])


def number_entry(value: bool | int | float) -> Entry:
    # As text, so that a NaN equals itself.
    if type(value) is float:
        return ["float", repr(value)]
    return [type(value).__name__, value]


def tensor_entry(tensor: Tensor, kind: str = "tensor") -> Entry:
    # The order of the axes in memory decides which kernels run, and so how they round.
    axes = range(tensor.ndim)
    order = list(axes)
    if not tensor.is_contiguous():
        order.sort(key=lambda axis: -tensor.stride()[axis])
    return [kind, label(tensor.dtype), list(tensor.shape), order]


def small_entry(tensor: Tensor) -> Entry | None:
    if tensor.numel() > SMALL or tensor.is_complex():
        return None
    return [*tensor_entry(tensor, "small"), tensor.flatten().tolist()]


class Inventory:
    """The entries of an optimizer over ``params``. It does not look into the ``outsiders``.

    Attributes:
        values: The object at each path.
        tensors: The contents of the entries that are too large to hold their own.
        known: The classes, functions and constants that it met, by label.
    """

    def __init__(
        self, optimizer: object, params: Mapping[str, Tensor], outsiders: Collection[int] = ()
    ) -> None:
        self.params = params
        self._outsiders = outsiders
        self.entries: dict[Path, Entry] = {}
        self.values: dict[Path, Any] = {}
        self.tensors: dict[Path, Tensor] = {}
        self.known: dict[str, Any] = {}
        self._names = {id(param): name for name, param in params.items()}
        self._seen: dict[int, Path] = {}
        self._add((), optimizer)

    def changes_from(self, new: Inventory, always: Collection[Path] = ()) -> Notes:
        """What turns the ``new`` optimizer into this one, and the entries at ``always``."""
        entries = {
            path: entry
            for path, entry in self.entries.items()
            if entry != new.entries.get(path) or path in self.tensors or path in always
        }
        gone = [path for path in (*new.entries, *always) if path not in self.entries]
        return Notes(entries | dict.fromkeys(gone), self.tensors)

    def _add(self, path: Path, value: Any) -> None:
        self.values[path] = value
        self.entries[path], children = self._describe(path, value)
        for key, child in children:
            self._add((*path, self._key(path, key)), child)

    def _describe(self, path: Path, value: Any) -> tuple[Entry, Iterable[tuple[Any, Any]]]:
        """A value's entry, and its children with their keys."""
        entry = self._constant(value)
        if entry is not None:
            return entry, ()
        if not isinstance(value, tuple | frozenset):
            first = self._seen.setdefault(id(value), path)
            if first != path:
                return ["same", list(first)], ()
        if isinstance(value, Tensor | np.ndarray | torch.Generator):
            return self._bulk(path, value), ()
        cls = self._noted(type(value))
        if isinstance(value, collections.defaultdict):  # a mere look leaves an empty dict behind
            filled = [(k, v) for k, v in value.items() if type(v) is not dict or v]
            return ["dict", cls, self._noted(value.default_factory)], filled
        if isinstance(value, dict):
            return ["dict", cls], value.items()
        if isinstance(value, set | frozenset):
            return ["set", cls], dict.fromkeys(value).items()
        if isinstance(value, collections.deque):
            return ["deque", cls, value.maxlen], enumerate(value)
        if isinstance(value, list | tuple):
            return ["list", cls], enumerate(value)
        if not hasattr(value, "__dict__") or isinstance(value, random.Random):
            raise UnstorableError(f"{spelled(path)} is a {type(value).__name__}")
        attributes = dict(vars(value))
        if not path:  # the optimizer itself, which may keep things on its parameters
            attributes[_ON_PARAMS] = {x: vars(x) for x in self.params.values() if vars(x)}
        return ["object", cls], attributes.items()

    def _constant(self, value: Any) -> Entry | None:
        if type(value) is int and value in self._names:
            return ["id", self._names[value]]
        if type(value) in (bool, int, float):
            return number_entry(value)
        if value is None or type(value) is str:
            return ["text", value]
        if isinstance(value, np.number | np.bool_):
            return ["numpy", value.dtype.name, value.tobytes().hex()]
        if id(value) in self._names:
            return ["param", self._names[id(value)]]
        is_code = inspect.isroutine(value) or isinstance(value, _CODE)
        if is_code or isinstance(value, _NAMED_BY_REPR) or id(value) in self._outsiders:
            return ["kept", self._noted(value)]
        return None

    def _noted(self, value: Any) -> str:
        name = label(value)
        is_function = inspect.isfunction(value) or inspect.isbuiltin(value)
        if isinstance(value, (type, *_NAMED_BY_REPR)) or (is_function and "<" not in name):
            self.known[name] = value
        return name

    def _bulk(self, path: Path, value: Any) -> Entry:
        if isinstance(value, torch.Generator):
            kind = "generator"
            tensor = value.get_state()
        elif isinstance(value, np.ndarray):
            kind = "array"
            tensor = torch.from_numpy(value.copy())
        elif value.layout is not torch.strided or type(value.data) is not Tensor:
            raise UnstorableError(f"{spelled(path)} is not a plain, dense tensor")
        else:
            entry = None if is_direct(path) else small_entry(value)
            if entry:
                return entry
            # It is too large for its entry, or in a plain slot.
            kind = "tensor"
            tensor = value.detach()
        self.tensors[path] = tensor
        return tensor_entry(tensor, kind)

    def _key(self, path: Path, key: Any) -> str:
        if type(key) is str:
            return repr(key)
        if type(key) is int and key in self._names:
            return f"#{self._names[key]}"
        if id(key) in self._names:
            return f"@{self._names[id(key)]}"
        for part in key if isinstance(key, tuple) else (key,):
            if not isinstance(part, (int, float, str, type(None), torch.Size, *_NAMED_BY_REPR)):
                raise UnstorableError(f"{spelled(path)} has a {type(part).__name__} for a key")
        if not isinstance(key, int | float):
            self.known[repr(key)] = key
        return repr(key)


_literal = functools.lru_cache(maxsize=4096)(ast.literal_eval)


class Restoration:
    """Applies notes to the optimizer that ``base`` lists, in place, with copies of their tensors.

    Notes may come from a file, so they can name only what ``base`` or ``known`` has. The tensors at
    the paths ``on_host`` go to the CPU, and the others to their parameter.
    """

    def __init__(
        self, base: Inventory, notes: Notes, known: Mapping[str, Any], on_host: Collection[Path]
    ) -> None:
        self._base = base
        self._notes = notes
        self._on_host = on_host
        self._known = {**_COMMON, **known, **base.known}
        self._entries = {p: e for p, e in (base.entries | notes.entries).items() if e is not None}
        self._children: dict[Path, list[Path]] = collections.defaultdict(list)
        for path in filter(None, self._entries):
            self._children[path[:-1]].append(path)
        self._built: dict[Path, Any] = {}

    def apply(self) -> None:
        for param, attributes in vars(self._value(())).pop(_ON_PARAMS).items():
            vars(param).update(attributes)

    def _value(self, path: Path) -> Any:
        if path not in self._built:
            self._built[path] = self._build(path)
        return self._built[path]

    def _build(self, path: Path) -> Any:
        entry = self._entries[path]
        kind, first, *rest = entry
        if kind in ("dict", "set", "deque", "list", "object"):
            return self._container(path, entry)
        if kind == "same":
            return self._value(tuple(first))
        if entry == self._base.entries.get(path) and path not in self._notes.tensors:
            return self._base.values[path]
        if kind in NUMBERS:
            return NUMBERS[kind](first)
        match kind:
            case "text":
                return first
            case "numpy":
                return np.frombuffer(bytes.fromhex(rest[0]), first)[0]
            case "param" | "id":
                return self._key(("@" if kind == "param" else "#") + first)
            case "kept":
                return self._named(first, path)
        return self._bulk(path, entry)

    def _named(self, name: str, path: Path) -> Any:
        if name not in self._known:
            raise UnstorableError(f"{spelled(path)} is a {name}, which cannot be made again")
        return self._known[name]

    def _key(self, text: str) -> Any:
        if text[0] in "@#":
            param = self._base.params[text[1:]]
            return param if text[0] == "@" else id(param)
        if text in self._known:
            return self._known[text]
        return _literal(text)

    def _bulk(self, path: Path, entry: Entry) -> Any:
        kind, dtype, shape, order, *written = entry
        dtype = self._named(dtype, path)
        old = self._base.values.get(path)
        if written:
            stored = torch.tensor(written[0], dtype=dtype)
        else:
            stored = self._notes.tensors[path]
        stored = stored.reshape(shape)
        if kind == "array":
            return stored.cpu().numpy().copy()
        if kind == "generator":
            if not isinstance(old, torch.Generator):
                raise UnstorableError(f"{spelled(path)} is a generator that a step has made")
            return old.set_state(stored.cpu().clone())
        if self._base.entries.get(path, [])[:4] == entry[:4]:  # the constructor may have views
            old.detach().copy_(stored)  # type: ignore[union-attr]
            return old
        near = self._base.params[owner(path) or next(iter(self._base.params))]
        device = "cpu" if path in self._on_host else near.device
        return torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(stored)

    def _container(self, path: Path, entry: Entry) -> Any:
        kind = entry[0]
        cls = self._named(entry[1], path)
        children = self._children[path]
        if kind in ("list", "deque"):
            children = sorted(children, key=lambda child: int(child[-1]))
        if issubclass(cls, tuple):
            return getattr(cls, "_make", cls)([self._value(child) for child in children])
        if issubclass(cls, frozenset):
            return cls(self._key(child[-1]) for child in children)
        # In place where it can be, as the constructor's closures may refer to the old object.
        is_there = entry == self._base.entries.get(path)
        made = self._base.values[path] if is_there else self._empty(path, cls)
        self._built[path] = made  # before its children, which may refer to it
        items = {self._key(child[-1]): self._value(child) for child in children}
        contents = vars(made) if kind == "object" else made
        contents.clear()
        if kind in ("list", "deque"):
            contents.extend(items.values())
        else:
            contents.update(items)
        return made

    def _empty(self, path: Path, cls: Any) -> Any:
        kind, _, *extra = self._entries[path]
        if kind == "object":
            return cls.__new__(cls)
        if kind == "deque":
            return cls(maxlen=extra[0])
        return cls(*(self._named(factory, path) for factory in extra))
