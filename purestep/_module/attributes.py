"""Putting a module's Python attributes back after a call."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from torch import nn

from purestep import _torch
from purestep._module.layout import joined
from purestep._tracing.cells import ABSENT, cells_in, equal, identical
from purestep._tracing.watching import BUILT_IN
from purestep._values import tree


class Attributes:
    """The attributes and hooks of some modules, and the containers in them."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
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
        self._stores = [
            store
            for module in modules.values()
            for store in (_torch.own_parameters(module), _torch.own_buffers(module))
        ]

    def remember(self) -> None:
        # This and `restore` run on every step, so the usual case stays in loops that are C's.
        self._attributes = list(map(dict.copy, map(vars, self._modules.values())))
        self._lists = list(map(list.copy, self._derived))
        self._sizes = list(map(len, self._stores))
        self._hook_count = sum(map(len, self._hooks))
        self._old_hooks = {id(hooks): hooks.copy() for hooks in filter(None, self._hooks)}
        for cell in self._cells:
            cell.remember()

    def restore(self) -> tuple[list[str], list[str]]:
        """Undo the changes. Names those that a later call might miss, and those that stay."""
        lost, kept = [], []
        if not _same_values(list(map(vars, self._modules.values())), self._attributes):
            for (prefix, module), old in zip(self._modules.items(), self._attributes, strict=True):
                if not identical(now := vars(module), old):
                    lost += [joined(prefix, key) for key in _carried(module, old)]
                    now.clear()
                    now.update(old)
        for value, items in zip(self._derived, self._lists, strict=True):
            value[:] = items
        if list(map(len, self._stores)) != self._sizes:
            prefixes = [prefix for prefix in self._modules for _ in ("parameters", "buffers")]
            for prefix, store, size in zip(prefixes, self._stores, self._sizes, strict=True):
                for key in list(store)[size:] if len(store) > size else ():
                    del store[key]
                    lost.append(joined(prefix, key))
        # Or a model that installs hooks once, behind a flag, would install them on every step.
        for hooks in self._hooks if sum(map(len, self._hooks)) != self._hook_count else ():
            hooks.clear()
            hooks.update(self._old_hooks.get(id(hooks), ()))
        for cell in self._cells:
            if not cell.change():
                continue
            if not cell.undoable:
                kept.append(cell.label)
                continue
            lost += [] if _is_activation(cell.value) else [cell.label]
            cell.restore()
        return lost, kept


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
