"""All or nothing: choosing between two trees on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep._values import bundles, tree
from purestep._values.state import HOST_FIELDS, TrainState
from purestep._values.tracing import is_free_to_read

T = TypeVar("T")
# Choosing in a bundle takes four launches, and three passes over the memory in place of one.
_FEWEST_BUNDLED, _LARGEST_BUNDLED = 5, 2**22


def select(condition: Tensor, new: T, old: T) -> T:
    """``new`` if the condition holds and ``old`` if not, without waiting for the device.

    Of two `TrainState` values, the host's counters always come from ``new``.

    >>> ps.select(torch.tensor(False), {"w": torch.ones(2)}, {"w": torch.zeros(2)})
    {'w': tensor([0., 0.])}
    """
    if isinstance(new, TrainState) and isinstance(old, TrainState):
        old = old.replace(**{name: getattr(new, name) for name in HOST_FIELDS})  # type: ignore[assignment]
    if is_free_to_read(condition):
        return new if condition else old
    return select_each([condition] * len(tree.leaves(new)), new, old)


def select_each(conditions: Sequence[Tensor | None], new: T, old: T) -> T:
    """`select` with a condition for each leaf. With None, the leaf comes from ``new``."""
    leaves, structure = tree.flatten(new)
    olds: list[Any] = structure.flatten_up_to(old)  # type: ignore[arg-type]
    left = {
        at: condition
        for at, (condition, leaf) in enumerate(zip(conditions, leaves, strict=True))
        if condition is not None and isinstance(leaf, Tensor) and leaf is not olds[at]
    }
    rows = {
        at: (leaves[at], olds[at])
        for at, condition in left.items()
        if bundles.has_foreach_kernels(leaves[at])
        and _is_flag_for(leaves[at], condition)
        and leaves[at].numel() <= _LARGEST_BUNDLED
    }
    for keys, (news, befores) in bundles.bundled(rows, fewest=_FEWEST_BUNDLED):
        chosen = news.where(tuple(left.pop(at) for at in keys), befores)
        for at, tensor in zip(keys, chosen.tensors, strict=True):
            leaves[at] = tensor
    for at, condition in left.items():
        leaves[at] = torch.where(condition, leaves[at], olds[at])
    return structure.unflatten(leaves)  # type: ignore[return-value]


def _is_flag_for(leaf: Tensor, condition: Tensor) -> bool:
    return condition.dtype is torch.bool and not condition.ndim and condition.device == leaf.device


def zero_unless(value: Any, condition: Tensor) -> Any:
    """A tensor or a bundle if the condition holds, and zeros if not, whatever NaN it has."""
    if type(value) is bundles.Bundle:
        return value.where(condition)
    if is_free_to_read(condition) and condition:
        return value
    if not (value.is_floating_point() or value.is_complex()):
        return value * condition
    if bundles.can_bundle(value) and not value.is_complex():  # spares the launch that makes a 0
        return (value.view(bundles.bits_of(value.dtype)) * condition).view(value.dtype)
    return torch.where(condition, value, 0)


def is_finite(tensor: Tensor) -> Tensor:
    """``isfinite`` of a real tensor, in half the launches."""
    return tensor.abs() < math.inf


def all_finite(values: tree.Tree) -> Tensor:
    """Whether no tensor in a tree holds a NaN or an infinity, as a tensor.

    >>> ps.all_finite({"loss": torch.tensor(1.0), "w": torch.tensor([float("nan")])})
    tensor(False)
    """
    flags = [leaf.isfinite().all() for leaf in tree.tensors(values)]
    return torch.stack(flags).all() if flags else torch.tensor(True)
