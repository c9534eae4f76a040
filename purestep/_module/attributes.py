"""Putting a module's Python attributes back after a call."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import nn

from purestep import _torch
from purestep._module import constants
from purestep._tracing.cells import ABSENT, cells_in, equal, identical
from purestep._tracing.watching import BUILT_IN
from purestep._values import tree


def joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


class Attributes:
    """The attributes and hooks of some modules, and the containers in them.

    ``followed`` names the attributes that each call gets from the state.
    """

    def __init__(self, modules: Mapping[str, nn.Module], followed: Collection[str] = ()) -> None:
        self._modules, self._followed = modules, followed
        self._constants: dict[str, tuple[object, bool]] = {}
        seen: set[int] = set()
        self._cells = [
            cell
            for prefix, module in modules.items()
            for key, value in vars(module).items()
            if key not in BUILT_IN and not is_derived(module, key)
            for cell in cells_in(joined(prefix, key), value, seen)
        ]
        self._derived = [
            value
            for module in modules.values()
            for key, value in vars(module).items()
            if isinstance(value, list) and is_derived(module, key)
        ]
        self._hooks = [
            hooks for module in modules.values() for hooks in _torch.all_hook_stores(module)
        ]
        kinds = _torch.own_parameters, _torch.own_buffers, _torch.own_children
        self._stores = [own(module) for module in modules.values() for own in kinds]

    def remember(self) -> None:
        # This and `restore` run on every step, so the usual case stays in loops that are C's.
        self._attributes = list(map(dict.copy, map(vars, self._modules.values())))
        self._lists = list(map(list.copy, self._derived))
        self._sizes = list(map(len, self._stores))
        self._hook_counts = list(map(len, self._hooks))
        self._old_hooks = {id(hooks): hooks.copy() for hooks in filter(None, self._hooks)}
        for cell in self._cells:
            cell.remember()

    def restore(self, judge: bool = False) -> tuple[list[str], list[str]]:
        """Undo the changes. To ``judge`` names those that a later call might miss.

        The second list has those that stay. An interrupted call can be repeated.
        """
        lost, kept = [], []
        if not _same_values(list(map(vars, self._modules.values())), self._attributes):
            for (prefix, module), old in zip(self._modules.items(), self._attributes, strict=True):
                if not identical(now := vars(module), old):
                    lost += self._missed(prefix, now, old, _carried(module, old) if judge else ())
                    now.clear()
                    now.update(old)
        for value, items in zip(self._derived, self._lists, strict=True):
            value[:] = items
        if list(map(len, self._stores)) != self._sizes:
            prefixes = [prefix for prefix in self._modules for _ in range(3)]
            for prefix, store, size in zip(prefixes, self._stores, self._sizes, strict=True):
                for key in list(store)[size:] if len(store) > size else ():
                    del store[key]
                    lost.append(joined(prefix, key))
        # Or a model that installs hooks once, behind a flag, would install them on every step.
        for hooks in self._hooks if list(map(len, self._hooks)) != self._hook_counts else ():
            hooks.clear()
            hooks.update(self._old_hooks.get(id(hooks), ()))
        for cell in self._cells:
            if not cell.change():
                continue
            if not cell.undoable:
                kept.append(cell.label)
                continue
            matters = judge and not _is_activation(cell.value)
            left = dict(cell.value.items()) if matters and isinstance(cell.value, dict) else None
            cell.restore()
            if left is not None:
                old = dict(cell.value.items())
                keys = [k for k in old | left if not equal(left.get(k, ABSENT), old.get(k, ABSENT))]
                matters = bool(self._missed(cell.label, left, old, keys))
            lost += [cell.label] if matters else []
        return lost, kept

    def _missed(
        self, prefix: str, now: Mapping[Any, Any], old: Mapping[Any, Any], keys: Iterable[Any]
    ) -> list[str]:
        """Leaves out what every call sets to one constant, as a classifier does its task's name."""
        missed = []
        for key in keys:
            label, value = joined(prefix, key), now.get(key, ABSENT)
            if label in self._followed:
                continue
            if isinstance(key, str) and constants.is_constant(value):
                if label not in self._constants:
                    code = self._modules.values()
                    remembers = constants.remembers(code, key, old.get(key) is None, value)
                    self._constants[label] = value, remembers
                if self._constants[label] == (value, False):
                    continue
            missed.append(label)
        return missed


def _same_values(now: list[dict[str, Any]], before: list[dict[str, Any]]) -> bool:
    news, olds = (chain.from_iterable(map(dict.values, dicts)) for dicts in (now, before))
    return list(map(len, now)) == list(map(len, before)) and all(map(operator.is_, news, olds))


def is_derived(module: nn.Module, key: str) -> bool:
    """Whether each forward pass computes an attribute anew, as weight norm does its weight."""
    own = _torch.own_parameters(module)
    return key in _torch.RECOMPUTED_ATTRIBUTES or f"{key}_orig" in own or f"{key}_g" in own


def _is_activation(value: object) -> bool:
    """Whether a value is part of this call's autograd graph, and so of no use to the next call."""
    return any(tensor.requires_grad for tensor in tree.tensors(value))


def _carried(module: nn.Module, before: dict[str, Any]) -> Iterator[str]:
    for key, value in vars(module).items():
        if equal(value, before.get(key, ABSENT)) or key in BUILT_IN or is_derived(module, key):
            continue
        if not _is_activation(value) and key not in _torch.HARMLESS_FLAGS:
            yield key
