"""What the built-in transforms keep in a state."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.tree import Tree

T = TypeVar("T")
EVALUATED = "evaluated"
"""The key in a slot for the weight to evaluate with, if that is not the one that is trained."""
REFRESHED = "refreshed"
"""The key in a slot that is refreshed now and then. A step then counts its updates on the host."""
BLOCK = 256
"""The elements of a moment in int8 that share a scale."""
SCALES = "_scales"
"""It ends the key in a slot for those, after the key of their moment."""


@tree.node
class Hyperparams:
    """The numbers of one transform. For a schedule, ``scheduled`` has the value last applied.

    ``given`` has the names and values with which the script built the transform. A run may move on
    from them, and a transform that was built with others can still tell. None if they are unknown.
    """

    constants: dict[str, Tensor]
    scheduled: dict[str, Tensor]
    memory: dict[str, Tree]
    count: Tensor | None
    given: tuple[tuple[str, float], ...] | None = tree.note(default=None)


@tree.node
class TransformState:
    """The state of a built-in transform: its numbers, and its tensors for each parameter.

    ``counts`` has the number of updates of each parameter, in the order of ``sorted(slots)``.
    """

    hyper: Hyperparams
    slots: dict[str, dict[str, Tensor]]
    counts: Tensor | None = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        slots = fields["slots"]
        # Pickles without `counts` have a count in each slot. That of from_torch is torch's own.
        if "counts" not in fields and slots and all(map(_holds_its_count, slots.values())):
            vars(self).update(
                slots={n: {k: v for k, v in s.items() if k != "step"} for n, s in slots.items()},
                counts=torch.stack([slots[name]["step"] for name in sorted(slots)], dim=-1),
            )


def _holds_its_count(slot: Mapping[str, Tensor]) -> bool:
    return "step" in slot and "_started" not in slot


def evaluated_params(opt_state: Tree) -> dict[str, Tensor]:
    parts = filter(is_transform_state, tree.flatten(opt_state, is_transform_state)[0])
    return {
        name: slot[EVALUATED]
        for part in parts
        for name, slot in part.slots.items()
        if EVALUATED in slot
    }


def has_refreshes(opt_state: Tree) -> bool:
    parts = filter(is_transform_state, tree.flatten(opt_state, is_transform_state)[0])
    return any(REFRESHED in slot for part in parts for slot in part.slots.values())


def with_evaluated(opt_state: Tree, params: Mapping[str, Tensor]) -> Tree:
    """A state that evaluates with ``params`` wherever it has weights to evaluate with."""

    def changed(part: Any) -> Any:
        if not is_transform_state(part):
            return part
        slots = part.slots.items()
        new = {name: slot | {EVALUATED: params[name]} for name, slot in slots if EVALUATED in slot}
        return dataclasses.replace(part, slots=part.slots | new)

    parts, structure = tree.flatten(opt_state, is_transform_state)
    return structure.unflatten(map(changed, parts))


def is_transform_state(value: object) -> bool:
    return type(value) is TransformState


def with_own_settings(
    state: T, own: Tree, edited: Collection[str] = ()
) -> tuple[T, dict[str, tuple[Any, Any]]]:
    """A state with those settings of ``own``, a state of the same form, that were built otherwise.

    ``edited`` has the paths of further constants to take. It also gives each setting's old and new
    value, by its path.
    """
    parts, structure = tree.flatten(state, _are_hyperparams)
    owns = tree.named_leaves(own, _are_hyperparams)
    changes = {}
    for at, path in enumerate(tree.path_names(structure)):
        old = parts[at]
        if not _are_hyperparams(old):
            continue
        new = owns[path]
        constants = dict(old.constants)
        memory = dict(old.memory)
        given = set(new.given or ()).difference(old.given or ())
        names = {name for name, _ in given}
        names.update(name for name in constants if f"{path}/constants/{name}" in edited)
        for name in sorted(names):
            if name in constants:
                changes[f"{path}/constants/{name}"] = constants[name], new.constants[name]
                constants[name] = new.constants[name]
            else:  # a plateau with another peak begins anew
                changes[f"{path}/memory/{name}"] = old.scheduled[name], new.scheduled[name]
                memory[name] = new.memory[name]
        parts[at] = dataclasses.replace(old, constants=constants, memory=memory, given=new.given)
    return structure.unflatten(parts), changes  # type: ignore[return-value]


def _are_hyperparams(value: object) -> bool:
    return type(value) is Hyperparams
