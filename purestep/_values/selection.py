"""All or nothing: choosing between two trees on the device."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.state import HOST_FIELDS, TrainState
from purestep._values.tracing import is_free_to_read

T = TypeVar("T")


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
    return tree.map_tensors(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)


def all_finite(values: tree.Tree) -> Tensor:
    """Whether no tensor in a tree holds a NaN or an infinity, as a tensor.

    >>> ps.all_finite({"loss": torch.tensor(1.0), "w": torch.tensor([float("nan")])})
    tensor(False)
    """
    flags = [leaf.isfinite().all() for leaf in tree.tensors(values)]
    return torch.stack(flags).all() if flags else torch.tensor(True)
