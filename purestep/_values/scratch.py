"""Memory for a moment's work, which goes back to the system afterwards."""

import mmap

import torch
from torch import Tensor

_LEAST_MAPPED_BYTES = 2**16


def scratch(count: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """A vector. Not from malloc, where small tensors would land in it and prevent its reuse."""
    size = count * dtype.itemsize
    if torch.device(device).type != "cpu" or size < _LEAST_MAPPED_BYTES:
        return torch.empty(count, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size), dtype=dtype)
