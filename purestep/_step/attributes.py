"""A module's Python attributes: putting them back after a call, and watching them under `jit`."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from purestep import _torch
from purestep._values import tree
from purestep._values.watching import LONGEST_WATCHED, Snapshot

_BUILT_IN = frozenset(vars(nn.Module()))


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        now, before = now.values(), before.values()
    return len(now) == len(before) and all(map(operator.is_, now, before))


def containers(modules: Mapping[str, nn.Module]) -> list[tuple[str, str, Any]]:
    """The lists, dicts and sets that modules hold, which a forward pass could change in place."""
    found = []
    for prefix, module in modules.items():
        for key, value in vars(module).items():
            if key not in _BUILT_IN and type(value) in (list, dict, set):
                found.append((prefix, key, value))
    return [entry for entry in found if len(entry[2]) <= LONGEST_WATCHED]


class SavedAttributes:
    """The attributes of some modules at one moment."""

    def __init__(self, modules: Mapping[str, nn.Module], inner: list[tuple[str, str, Any]]) -> None:
        self._modules = modules
        self._attributes = [vars(module).copy() for module in modules.values()]
        self._sizes = [_size(module) for module in modules.values()]
        self._inner = [(prefix, key, value, copy.copy(value)) for prefix, key, value in inner]

    def restore(self) -> list[str]:
        """Undo every change, and name those that a later call might have depended on."""
        lost = []
        saved = zip(self._modules.items(), self._attributes, self._sizes, strict=True)
        for (prefix, module), before, size in saved:
            now = vars(module)
            if not _same(now, before):
                lost += [_name(prefix, key) for key in _carried(module, before)]
                now.clear()
                now.update(before)
            if _size(module) != size:
                lost += [_name(prefix, key) for key in _drop_additions(module, size)]
        for prefix, key, value, before in self._inner:
            if not (value == before if isinstance(value, set) else _same(value, before)):
                if key not in _torch.RECOMPUTED_ATTRIBUTES and not _is_activation(value):
                    lost.append(_name(prefix, key))
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(before)
        return lost


def _size(module: nn.Module) -> tuple[int, int]:
    return len(_torch.own_parameters(module)), len(_torch.own_buffers(module))


def _drop_additions(module: nn.Module, size: tuple[int, int]) -> Iterator[str]:
    stores = _torch.own_parameters(module), _torch.own_buffers(module)
    for store, length in zip(stores, size, strict=True):
        for key in list(store)[length:]:
            del store[key]
            yield key


def _name(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def _is_activation(value: object) -> bool:
    """Whether a value is part of this call's autograd graph, and so of no use to the next call."""
    return any(tensor.requires_grad for tensor in tree.tensors(value))


def _carried(module: nn.Module, before: dict[str, Any]) -> Iterator[str]:
    own = _torch.own_parameters(module)
    for key, value in vars(module).items():
        old = before.get(key, before)
        unchanged = value is old or (
            type(value) is type(old) and isinstance(value, int | float | str) and value == old
        )
        derived = key in _torch.RECOMPUTED_ATTRIBUTES or f"{key}_orig" in own or f"{key}_g" in own
        if not (unchanged or derived or key in _BUILT_IN or _is_activation(value)):
            yield key


def watch_modules(modules: Mapping[str, nn.Module]) -> Snapshot:
    """A watch on what a forward pass can read of its modules, besides the state's tensors."""
    snapshot = Snapshot()
    for prefix, module in modules.items():
        label = _name("model", prefix) if prefix else "model"
        # The step sets the mode itself, so a user's model.eval() changes nothing.
        snapshot.add_attributes(label, vars(module), ignored={"training"}, unopened=_BUILT_IN)
        for hooks in _torch.own_hooks(module):
            snapshot.add_container(f"the hooks of {label}", hooks)
    return snapshot


def user_code(modules: Mapping[str, nn.Module]) -> Iterator[Any]:
    """The hooks and forward methods of modules, whose closures and globals a trace reads too."""
    for module in modules.values():
        yield inspect.getattr_static(type(module), "forward")
        yield from (
            value
            for value in vars(module).values()
            if callable(value) and not isinstance(value, Tensor)
        )
        for hooks in _torch.own_hooks(module):
            yield from hooks.values()
