"""Collectives that return their result, and so can be traced."""

from __future__ import annotations

import datetime

import torch
from torch import Tensor


def _world() -> str:
    import torch.distributed._functional_collectives  # registers their fake kernels

    return torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]


def exchange_timeout(device: torch.device) -> datetime.timedelta:
    """How long the default group's collectives on a kind of device may take."""
    return torch.distributed.group.WORLD._get_backend(device).options._timeout  # type: ignore[union-attr]


def start_sum(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.all_reduce(tensor, "sum", _world())


def start_gather(tensor: Tensor, size: int) -> Tensor:
    return torch.ops._c10d_functional.all_gather_into_tensor(tensor, size, _world())


def wait(started: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(started)
