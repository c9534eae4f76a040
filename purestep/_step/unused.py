"""Holds still the parameters that only the device knows to have gone unused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.selection import select
from purestep._values.tree import Tree
from purestep.optim._hyperparams import TransformState, is_transform_state


def keep_unused(used: Mapping[str, Tensor], new: Tree, old: Tree) -> Tree:
    """Undo the update of all that is filed under the name of a parameter that went unused."""
    parts, structure = tree.flatten(new, is_transform_state)
    olds: list[Any] = structure.flatten_up_to(old)
    for position, path in enumerate(structure.paths()):
        part, before = parts[position], olds[position]
        if is_transform_state(part) and not used.keys().isdisjoint(part.slots):
            slots = keep_unused(used, part.slots, before.slots)
            parts[position] = TransformState(part.hyper, slots, _counts(used, part, before))
        elif (name := next((key for key in reversed(path) if key in used), None)) is not None:
            parts[position] = select(used[name], part, before)
    return structure.unflatten(parts)


def _counts(used: Mapping[str, Tensor], new: TransformState, old: TransformState) -> Tensor | None:
    if new.counts is None or old.counts is None:
        return None
    flags = [
        used[name] if name in used else new.counts.new_ones((), dtype=torch.bool)
        for name in sorted(new.slots)
    ]
    return torch.where(torch.stack(flags), new.counts, old.counts)
