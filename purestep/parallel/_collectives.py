"""All-reduce and all-gather, as pure functions that compile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import Collective, tracer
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
    sent = list(map(_reals, own))
    if via is not None:
        sent = [value.to(via) for value in sent]
    started = []
    for bucket in _buckets(sent):
        flat = torch.cat([sent[at].reshape(-1) for at in bucket])
        pending = _torch.start_sum(flat, _group(over))
        started.append((bucket, pending))
        if early:
            paths = tuple(structure.paths()[at] for at in bucket)
            tracer().note_collective(pending, Collective.SUM, paths)

    # Only these are kept for the wait, so that the tensors themselves can be freed.
    shapes = [value.shape for value in sent]
    reals = [_reals(value).dtype for value in own]
    are_complex = [value.is_complex() for value in own]

    def wait() -> T:
        sums: dict[int, Tensor] = {}
        for bucket, pending in started:
            parts = _torch.wait(pending).split([shapes[at].numel() for at in bucket])
            for at, part in zip(bucket, parts, strict=True):
                part = part.view(shapes[at]).to(reals[at])
                if are_complex[at]:
                    part = torch.complex(*part.unbind(-1))
                sums[at] = part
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
    if bits.dtype is torch.int16:  # which no back end can add
        return bits.int()
    return bits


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
        flat = torch.cat([parts[at] for at in bucket])
        rows = _torch.wait(_torch.start_gather(flat, size, group))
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


def summed_rows(table: Tensor, used: Tensor, over: Axis) -> tuple[Tensor, Tensor]:
    """The sum of tables that are zero but for the ``used`` rows, and the rows that any rank used.

    Ranks use different numbers of rows, which no graph can know. So it is one operator.
    """
    if over.size == 1:
        return table, used
    return _sum_of_rows_operator()(table, used, over.size, over.group)


def _sum_of_rows(
    table: Tensor, used: Tensor, size: int, group: str | None
) -> tuple[Tensor, Tensor]:
    def of_all_ranks(own: Tensor) -> Tensor:
        return _torch.wait(_torch.start_gather(own, size, group))

    own = used.nonzero().flatten()
    total = torch.zeros_like(table)
    anywhere = torch.zeros_like(used)
    most = int(of_all_ranks(own.new_full((1,), len(own))).max())
    if most:
        rows = of_all_ranks(F.pad(own, (0, most - len(own)), value=-1)).unique()
        rows = rows[rows >= 0]
        total[rows] = _torch.wait(_torch.start_sum(table[rows], group))
        anywhere[rows] = True
    return total, anywhere


@functools.cache
def _sum_of_rows_operator() -> Any:
    operator = torch.library.custom_op(_torch.SUM_OF_ROWS, _sum_of_rows, mutates_args=())
    operator.register_fake(
        lambda table, used, *_: (torch.empty_like(table), torch.empty_like(used))
    )
    return operator
