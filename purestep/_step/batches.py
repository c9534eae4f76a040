"""The copy of a batch that the user's code gets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.state import WITHOUT_VALUES
from purestep._values.tree import Tree


def private_batch(batch: Tree, device: torch.device) -> Tree:
    """With the same classes, attributes, order and aliasing. The loss may write to it."""
    are_columns = tree.are_columns(batch)
    if are_columns:
        values = batch
        structure = None
    else:
        values, structure = tree.flatten_with_attributes(batch)
    copies: dict[int, Tensor] = {}
    for value in values:
        if isinstance(value, Tensor) and id(value) not in copies:
            if value.device != device:
                _check_device(batch, value, device)
            copies[id(value)] = _copy_of(value)
    copied = [copies.get(id(value), value) for value in values]
    if structure is None:
        return type(batch)(copied)
    return structure.unflatten(copied)


def _copy_of(tensor: Tensor) -> Tensor:
    is_tracked = tensor.requires_grad and not _torch.under_func_transform()
    copy = tracer().clone(tensor.detach() if is_tracked else tensor)
    for name, value in vars(tensor).items():
        vars(copy).setdefault(name, value)
    return copy


def _check_device(batch: Tree, tensor: Any, device: torch.device) -> None:
    # Lengths and other integers often stay on the host on purpose, and so do objects' attributes.
    if not tensor.ndim or (tensor.is_cpu and not tensor.is_floating_point()):
        return
    for path, leaf in tree.named_leaves(batch).items():
        if leaf is tensor:
            name = "/".join(filter(None, ["batch", path]))
            repair = "Move the batch, as fit and evaluate do, or the state with state.to(device)."
            raise ValueError(
                f"{name} is on {tensor.device}, but the state is on {device}. "
                + (WITHOUT_VALUES if device.type == "meta" else repair)
            )
