"""Streams, and the private pools of CUDA's caching allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def current_cuda_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def is_on_default_stream(device: torch.device) -> bool:
    """Whether a device is the current one, and its current stream is the default one."""
    return device.index == torch._C._cuda_getDevice() and current_cuda_stream(device.index) == 0


@contextlib.contextmanager
def allocating_to(pool: Any, device: torch.device) -> Iterator[None]:
    """This thread allocates from a CUDA graph's pool, although nothing is being recorded."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        stop_allocating_to(pool, device)


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Also what a CUDA graph leaves undone when the end of its recording raises."""
    with contextlib.suppress(RuntimeError):  # it had stopped
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def without_ownership(tensor: Tensor) -> Tensor:
    """A tensor at the same address, which does not keep the allocator from reusing that."""
    own = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(own.data_ptr(), own.device, own.nbytes())
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
