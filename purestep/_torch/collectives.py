"""Collectives that return their result, and so can be traced."""

from __future__ import annotations

import datetime

import torch
from torch import Tensor, fx

SUM_OF_ROWS = "purestep::sum_of_rows"
KEEP_THE_ORDER = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
"""Without these settings, Inductor moves each wait back to its start."""


def _named(group: str | None) -> str:
    import torch.distributed._functional_collectives  # registers their fake kernels

    return group or torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]


def collective_timeout(device: torch.device) -> datetime.timedelta:
    """How long the default group's collectives on a kind of device may take."""
    return torch.distributed.group.WORLD._get_backend(device).options._timeout  # type: ignore[union-attr]


def start_sum(tensor: Tensor, group: str | None = None) -> Tensor:
    name = _named(group)
    return torch.ops._c10d_functional.all_reduce(tensor, "sum", name)


def start_gather(tensor: Tensor, size: int, group: str | None = None) -> Tensor:
    name = _named(group)
    return torch.ops._c10d_functional.all_gather_into_tensor(tensor, size, name)


def start_scatter(tensor: Tensor, size: int, group: str | None = None) -> Tensor:
    """Each rank gets the sum of one part."""
    name = _named(group)
    return torch.ops._c10d_functional.reduce_scatter_tensor(tensor, "sum", size, name)


def wait(started: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(started)


def collective_of(node: fx.Node) -> str | None:
    """For a node that calls a collective or waits for one, the operator's own name."""
    space, _, name = str(node.target).partition(".")
    name = name.partition(".")[0]
    is_collective = node.op == "call_function" and (
        "c10d" in space or f"{space}::{name}" == SUM_OF_ROWS
    )
    if not is_collective:
        return None
    return name


def is_wait(node: fx.Node) -> bool:
    return collective_of(node) == "wait_tensor"


def abort_process_groups() -> None:
    """Ends all of this rank's groups, without a word to the other ranks."""
    torch.distributed.distributed_c10d._abort_process_group()
