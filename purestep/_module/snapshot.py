"""Every place in which a model's code can leave a value, with what it holds before a call."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import operator
import types
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import packing
from purestep._tracing.cells import LONGEST, PLAIN, Cell, identical, leaf_cell
from purestep._tracing.following import Origin, origin
from purestep._tracing.watching import BUILT_IN
from purestep._values import foreign

_DEEPEST = 4
_MOST_ITEMS = 64
"""In a sequence whose items are searched. A longer one is data, and no part of the model."""
_CONTAINERS = (dict, list, set, collections.deque)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


def joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def is_derived(module: nn.Module, key: str) -> bool:
    """Whether each forward pass computes an attribute anew, as weight norm does its weight."""
    own = _torch.own_parameters(module)
    return key in _torch.RECOMPUTED_ATTRIBUTES or f"{key}_orig" in own or f"{key}_g" in own


def _base(container: Any) -> Any:
    """A subclass may give its own methods another meaning, so those of its base are used."""
    kinds = (collections.OrderedDict, *_CONTAINERS)
    return next(kind for kind in kinds if isinstance(container, kind))


def contents_of(container: Any) -> Any:
    """A plain dict or list."""
    if not isinstance(container, dict):
        return [*container]
    return dict(_base(container).items(container))


def fill(container: Any, contents: Any) -> None:
    base = _base(container)
    if isinstance(container, dict):
        if list(container) != list(contents):
            base.clear(container)
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    else:
        base.clear(container)
        (base.update if base is set else base.extend)(container, contents)


class Held(NamedTuple):
    """A container, and the `contents_of` it before the call."""

    container: Any
    before: Any

    def has_changed(self) -> bool:
        if isinstance(self.container, set):
            return self.container != set(self.before)
        return not identical(contents_of(self.container), self.before)


class Snapshot:
    """It serves call after call, for as long as `is_current`. All its dicts are by name.

    Attributes:
        namespaces: The attributes of the modules and of the objects in them, and their layers.
        containers: The dicts, lists, sets and deques in those.
        sources: The random generators and arrays.
        tensors: Those that are neither parameters nor buffers.
        parts: All of these, and whatever else the model holds that is no plain value.
        fixed: The iterators and the long containers, which no state could carry.
        derived: What each call computes anew.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        classes = {cls for module in modules.values() for cls in type(module).__mro__}
        self._packages = {_package(cls) for cls in classes} - {"torch", "builtins"}
        self.namespaces: dict[str, Held] = {}
        self.containers: dict[str, Held] = {}
        self.sources: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.parts: dict[str, Any] = {f"layer {name}": module for name, module in modules.items()}
        self.names = {id(part): name for name, part in self.parts.items()}
        self.fixed: list[Cell] = []
        self.derived: set[str] = set()
        for prefix, module in modules.items():
            self._add_module(prefix, module)

        # Views of all the containers, which show any change without a walk.
        stores = [held.container for held in self.namespaces.values()]
        self._views: list[Any] = list(map(dict.values, stores))
        for container, _ in self.containers.values():
            if isinstance(container, dict):
                base = _base(container)
                self._views += [base.keys(container), base.values(container)]
            else:
                self._views.append(container)
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        # This runs twice on every step, so it stays in loops that are C's.
        if list(map(len, self._views)) != self._lengths:
            return False
        return all(map(operator.is_, chain.from_iterable(self._views), self._items))

    def defines(self, cls: type) -> bool:
        """Whether a class is the user's, or of a package that the model's layers come from."""
        is_own = origin(cls.__module__) is Origin.USER or _package(cls) in self._packages
        return is_own or cls in _NAMESPACES

    def _add_module(self, prefix: str, module: nn.Module) -> None:
        attributes = vars(module)
        self.namespaces[prefix] = Held(attributes, attributes.copy())
        layers = _torch.own_children(module)
        if type(layers) is dict:  # not in a scripted module
            self.namespaces[joined(prefix, "_modules")] = Held(layers, layers.copy())
        for key, value in attributes.items():
            if key in BUILT_IN and key != _torch.NON_PERSISTENT:
                continue
            name = joined(prefix, key)
            if not is_derived(module, key):
                self._add(name, value, 1)
                continue
            self.derived.add(name)
            if type(value) is list:
                self.containers[name] = Held(value, contents_of(value))
        for key, param in _torch.own_parameters(module).items():
            # A subclass may keep objects, as a quantized weight does its scales.
            for attribute, value in getattr(param, "__dict__", {}).items():
                if self.defines(type(value)) and not isinstance(value, Tensor):
                    self._add(f"{joined(prefix, key)}.{attribute}", value, 1)

    def _add(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)  # isinstance would ask the object
        if kind in PLAIN or id(value) in self.names or issubclass(kind, nn.Parameter):
            return
        self.parts[name] = value
        self.names[id(value)] = name
        if issubclass(kind, Tensor):
            if _is_ordinary(value):
                self.tensors[name] = value
        elif kind in packing.GENERATORS:
            if not packing.is_global(value):
                self.sources[name] = value
        elif kind is np.ndarray:
            if packing.is_plain_array(value) and value.flags.writeable:
                self.sources[name] = value
        elif issubclass(kind, _CONTAINERS) and len(value) > LONGEST:
            self.fixed.append(_Length(name, value))
        elif (iterator := leaf_cell(name, value, 0)) is not None:
            self.fixed.append(iterator)
        elif depth <= _DEEPEST:
            for key, part in self._opened(name, value):
                self._add(f"{name}.{key}", part, depth + 1)

    def _opened(self, name: str, value: Any) -> list[tuple[Any, Any]]:
        """Notes a container or an object, and gives what is in it."""
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            contents = contents_of(value)
            self.containers[name] = Held(value, contents)
            if isinstance(contents, dict):
                keys = (key if type(key) is str else at for at, key in enumerate(contents))
                return list(zip(keys, contents.values(), strict=True))
        if issubclass(kind, list | tuple | collections.deque):
            if len(value) <= _MOST_ITEMS:
                return list(enumerate(value))
            return []
        is_searched = self.defines(kind) or dataclasses.is_dataclass(kind)
        if is_searched and kind.__dictoffset__ and foreign.is_only_attributes(kind):
            self.namespaces[name] = Held(vars(value), vars(value).copy())
            return list(vars(value).items())
        return []


class _Length(Cell):
    def remember(self) -> None:
        self._before = len(self.value)

    def change(self) -> str | None:
        if len(self.value) == self._before:
            return None
        return f"{self.label} changed its length"


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_ordinary(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or _torch.unwrap_func_tensor(tensor) is not tensor:
        return False
    with _torch.without_function_modes():
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        return is_dense and not (tensor.requires_grad or tensor.is_inference() or tensor.is_meta)
