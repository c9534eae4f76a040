"""Scalars on a device, and the dtypes that sums need."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def wide_float(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    if device.type == "mps":
        return torch.float32
    return torch.float64


def widen(tensor: Tensor) -> Tensor:
    """A tensor in the dtype that sums of many like it need."""
    if tensor.is_floating_point():
        dtype = wide_float(tensor.device)
    elif tensor.is_complex():
        dtype = wide_float(tensor.device).to_complex()
    else:
        dtype = torch.int64
    if tensor.dtype is dtype:
        return tensor
    return tensor.to(dtype)


def divisor(weight: Tensor) -> Tensor:
    """A weight to divide a total by: 1 in place of 0, so that an empty batch gives no NaN."""
    return torch.where(weight == 0, 1, weight)


def as_scalar(value: Any, device: torch.device | None) -> Tensor:
    """A number as a tensor on a device, made there so that nothing waits for a copy."""
    if isinstance(value, Tensor):
        return value
    device = device or torch.device("cpu")
    dtype = torch.int64 if isinstance(value, int | torch.SymInt) else wide_float(device)
    return torch.scalar_tensor(value, dtype=dtype, device=device)
