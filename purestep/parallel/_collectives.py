"""Exchanges between ranks, as pure functions that compile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import tree

T = TypeVar("T")
BUCKET_BYTES = 25 * 2**20


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Positions of tensors of one dtype that travel together. A large tensor travels alone."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[int] = []
        size = 0
        for at, tensor in enumerate(tensors):
            if tensor.dtype is dtype:
                if bucket and size + tensor.numel() * tensor.itemsize > BUCKET_BYTES:
                    yield bucket
                    bucket, size = [], 0
                bucket.append(at)
                size += tensor.numel() * tensor.itemsize
        yield bucket


def summed(values: T, *, via: torch.dtype | None = None) -> T:
    """A tree's sum over the ranks, in few collectives. It travels in the dtype ``via``."""
    own, structure = tree.flatten(values)
    sent = [value if via is None else value.to(via) for value in own]
    started = [
        (bucket, _torch.start_sum(torch.cat([sent[at].reshape(-1) for at in bucket])))
        for bucket in _buckets(sent)
    ]
    for bucket, pending in started:
        parts = _torch.wait(pending).split([own[at].numel() for at in bucket])
        for at, part in zip(bucket, parts, strict=True):
            own[at] = part.view(own[at].shape).to(own[at].dtype)
    return structure.unflatten(own)  # type: ignore[return-value]


def gathered(parts: Sequence[Tensor], size: int) -> list[Tensor]:
    """Each flat part joined with the same part of the other ranks, in the order of ranks."""
    joined = list(parts)
    for bucket in _buckets(parts):
        rows = _torch.wait(_torch.start_gather(torch.cat([parts[at] for at in bucket]), size))
        columns = rows.view(size, -1).split([len(parts[at]) for at in bucket], dim=1)
        for at, column in zip(bucket, columns, strict=True):
            joined[at] = column.reshape(-1)
    return joined


class _SharedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return summed(value)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return _SharedSum.apply(grad)


def differentiable_sum(value: Tensor) -> Tensor:
    """The sum over ranks. Its gradient is that of the sum of all ranks' losses."""
    return _SharedSum.apply(value)
