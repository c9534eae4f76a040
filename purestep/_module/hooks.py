"""The hooks that a model's own code installs or removes during a call.

A state cannot hold a function. So a hook that a call installs is removed again, together with the
flag that says that it is there, and the next call installs it anew.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from purestep import _torch
from purestep._values import tree
from purestep._values.carried import Packed

Position = tuple[str, int, int]
"""A module's name, which of its kinds of hooks, and which hook of that kind."""


Installed = dict[int, dict[int, Any]]
"""A copy of each store that has hooks, by the store's id."""


class Hooks:
    """The forward and backward hooks of all of a model's modules."""

    REMOVED = ".removed_hooks"
    """The name under which a state carries the `Position` of each hook that has removed itself."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._by_place = {
            (prefix, kind): store
            for prefix, module in modules.items()
            for kind, store in enumerate(_torch.all_hook_stores(module))
        }
        self._stores = list(self._by_place.values())

    def now(self) -> Installed:
        return {id(store): store.copy() for store in filter(None, self._stores)}

    def _have_changed(self, before: Installed) -> bool:
        if not before:
            return any(self._stores)
        now = {id(store): store.keys() for store in filter(None, self._stores)}
        return now != {key: store.keys() for key, store in before.items()}

    def restore(self, before: Installed) -> None:
        if not self._have_changed(before):
            return
        for store in self._stores:
            store.clear()
            store.update(before.get(id(store), ()))

    def remove(self, positions: Iterable[Position]) -> None:
        for prefix, kind, at in sorted(positions, reverse=True):
            store = self._by_place.get((prefix, kind), {})
            for key in list(store)[at : at + 1]:
                del store[key]

    def settled(
        self, changes: dict[str, Packed], before: Installed, given: Mapping[str, Packed]
    ) -> dict[str, Packed]:
        """A call's changes, with the hooks that are gone, and without the flags of new ones."""
        if not self._have_changed(before):
            return changes
        removed = []
        has_new = False
        for (prefix, kind), store in self._by_place.items():
            old = before.get(id(store), {})
            removed += [(prefix, kind, at) for at, key in enumerate(old) if key not in store]
            has_new |= any(key not in old for key in store)
        if removed:
            changes = changes | {self.REMOVED: Packed((), ("constant", tuple(removed)))}
        if not has_new:
            return changes
        return _without_flags(changes, given)


def _without_flags(changes: dict[str, Packed], given: Mapping[str, Packed]) -> dict[str, Packed]:
    handles = [name for name, packed in changes.items() if "RemovableHandle" in repr(packed.form)]
    flags = [name for name in changes if name.endswith(_torch.HOOK_FLAG)]
    if not flags:  # or else the hooks are those of transformers
        new = {name: x for name, x in changes.items() if name not in given and name not in handles}
        flags = [name for name, packed in new.items() if packed.form in _FLAGS]
        owners = {name.rpartition(".")[0] for name in flags}
        beside = [name for name in new if name.rpartition(".")[0] in owners and name not in flags]
        # What is set behind the same flag would be set again on each call.
        if len(flags) > 1 or any("('tensor', True)" not in repr(new[x].form) for x in beside):
            raise ValueError(
                f"The model installs hooks as it runs, and sets {tree.listing(flags + beside)}. A "
                "state cannot hold a hook, nor tell which of these stand for it. Install the hooks "
                "when the model is built, or call the model once before make_step."
            )
    return {name: packed for name, packed in changes.items() if name not in handles + flags}


_FLAGS = (("constant", True), ("constant", False))
