"""What the built-in transforms keep in a state."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.tree import Tree

EVALUATED = "evaluated"
"""The key in a slot for the weight to evaluate with, if that is not the one that is trained."""
REFRESHED = "refreshed"
"""The key in a slot that is refreshed now and then. A step then counts its updates on the host."""


@tree.node
class Hyperparams:
    """The numbers of one transform. For a schedule, ``scheduled`` has the value last applied."""

    constants: dict[str, Tensor]
    scheduled: dict[str, Tensor]
    memory: dict[str, Tree]
    count: Tensor | None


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
