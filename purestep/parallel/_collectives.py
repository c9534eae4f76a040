"""Exchanges between ranks, as pure functions that compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import Exchange, tracer
from purestep._values import tree
from purestep._values.bundles import bits_of
from purestep._values.placement import Axis, in_force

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
                    bucket = []
                    size = 0
                bucket.append(at)
                size += tensor.numel() * tensor.itemsize
        yield bucket


def summed(values: T, *, over: Axis | None = None, via: torch.dtype | None = None) -> T:
    """A tree's sum over some ranks, or all, in few collectives. It travels in the dtype ``via``."""
    return start_summing(values, over=over, via=via)()


def start_summing(
    values: T, *, over: Axis | None = None, via: torch.dtype | None = None, early: bool = False
) -> Callable[[], T]:
    """Returns a wait for `summed`. With ``early``, `jit` starts it as soon as it can."""
    if over is not None and over.size == 1:
        return lambda: values
    own, structure = tree.flatten(values)
    sent = [_reals(value) if via is None else _reals(value).to(via) for value in own]
    started = [
        (some, _torch.start_sum(torch.cat([sent[at].reshape(-1) for at in some]), _group(over)))
        for some in _buckets(sent)
    ]
    for some, pending in started if early else ():
        tracer().note_exchange(pending, Exchange.SUM, tuple(structure.paths()[at] for at in some))
    shapes = [value.shape for value in sent]
    reals = [_reals(value).dtype for value in own]
    are_complex = [value.is_complex() for value in own]

    def wait() -> T:
        sums: dict[int, Tensor] = {}
        for bucket, pending in started:
            parts = _torch.wait(pending).split([shapes[at].numel() for at in bucket])
            for at, part in zip(bucket, parts, strict=True):
                part = part.view(shapes[at]).to(reals[at])
                sums[at] = torch.complex(*part.unbind(-1)) if are_complex[at] else part
        return structure.unflatten(sums[at] for at in range(len(sums)))  # type: ignore[return-value]

    return wait


def _group(ranks: Axis | None) -> str | None:
    return None if ranks is None else ranks.group


def _reals(value: Tensor) -> Tensor:
    if not value.is_complex():
        return value
    return torch.view_as_real(value.resolve_conj())


def _like(example: Tensor, reals: Tensor) -> Tensor:
    """Undo `_reals`."""
    if not example.is_complex():
        return reals
    return torch.complex(*reals.unbind(-1))


def summed_exactly(values: T, over: Axis) -> T:
    """`summed` in float64, so that all dtypes travel together. An int64 goes in two halves."""
    own, structure = tree.flatten(values)
    long = [at for at, value in enumerate(own) if value.dtype is torch.int64]
    joined = torch.cat([own[at].reshape(-1) for at in long])
    others = {at: value for at, value in enumerate(own) if value.dtype is not torch.int64}
    halves = joined >> 32, joined & (2**32 - 1)
    sums, (high, low) = summed((others, halves), over=over, via=torch.float64)
    parts = (high * 2**32 + low).split([own[at].numel() for at in long])
    sums |= {at: part.view(own[at].shape) for at, part in zip(long, parts, strict=True)}
    return structure.unflatten(sums[at] for at in range(len(own)))  # type: ignore[return-value]


def as_bits(value: Tensor) -> Tensor:
    """Integers with a tensor's bits. Adding zeros leaves them alone, as it would not −0.0."""
    if value.dtype is torch.bool:
        return value.to(torch.uint8)
    reals = _reals(value.detach())
    bits = reals.view(bits_of(reals.dtype))
    return bits.int() if bits.dtype is torch.int16 else bits  # which no back end can add


def from_bits(bits: Tensor, like: Tensor) -> Tensor:
    """Undo `as_bits`."""
    if like.dtype is torch.bool:
        return bits.bool()
    dtype = _reals(like).dtype
    # A copy, as torch.save refuses tensors that view one bucket as different types.
    return _like(like, bits.to(bits_of(dtype), copy=True).view(dtype))


def gathered(parts: Sequence[Tensor], size: int) -> list[Tensor]:
    """Each flat part joined with the same part of the other ranks, in the order of ranks."""
    joined = list(parts)
    placement = in_force()
    group = placement.grid.world.group if placement else None
    for bucket in _buckets(parts):
        rows = _torch.wait(
            _torch.start_gather(torch.cat([parts[at] for at in bucket]), size, group)
        )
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
