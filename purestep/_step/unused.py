"""Holds still the parameters that only the device knows to have gone unused."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.selection import select_each
from purestep._values.transform_state import is_transform_state
from purestep._values.tree import Tree


def keep_unused(used: Mapping[str, Tensor], new: Tree, old: Tree) -> Tree:
    """Undo the update of all that is filed under the name of a parameter that went unused."""
    return select_each(_conditions(used, new), new, old)


def _conditions(used: Mapping[str, Tensor], values: Tree) -> list[Tensor | None]:
    """For each leaf, whether its parameter was used; None if it belongs to no parameter."""
    parts, structure = tree.flatten(values, is_transform_state)
    conditions: list[Tensor | None] = []
    for part, path in zip(parts, structure.paths(), strict=True):
        if is_transform_state(part) and not used.keys().isdisjoint(part.slots):
            conditions += [None] * len(tree.leaves(part.hyper)) + _conditions(used, part.slots)
            if part.counts is not None:
                conditions.append(_in_order_of_counts(used, sorted(part.slots), part.counts))
        else:
            flag = next((used[key] for key in reversed(path) if key in used), None)
            conditions += [flag] * (len(tree.leaves(part)) if is_transform_state(part) else 1)
    return conditions


def _in_order_of_counts(used: Mapping[str, Tensor], names: list[str], counts: Tensor) -> Tensor:
    return torch.stack(
        [used[name] if name in used else counts.new_ones((), dtype=torch.bool) for name in names]
    )
