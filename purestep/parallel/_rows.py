"""Summing a sparse table's gradient over ranks, at a cost in traffic that follows the batch."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep import _torch
from purestep._values.placement import Axis


def summed_rows(table: Tensor, used: Tensor, over: Axis) -> tuple[Tensor, Tensor]:
    """The sum of tables that are zero but for the ``used`` rows, and the rows that any rank used.

    Ranks use different numbers of rows, which no graph can know. So it is one operator.
    """
    if over.size == 1:
        return (table, used)
    return _operator()(table, used, over.size, over.group)


def _sum(table: Tensor, used: Tensor, size: int, group: str | None) -> tuple[Tensor, Tensor]:
    def gathered(own: Tensor) -> Tensor:
        return _torch.wait(_torch.start_gather(own, size, group))

    own = used.nonzero().flatten()
    total = torch.zeros_like(table)
    anywhere = torch.zeros_like(used)
    most = int(gathered(own.new_full((1,), len(own))).max())
    if most:
        rows = gathered(F.pad(own, (0, most - len(own)), value=-1)).unique()
        rows = rows[rows >= 0]
        total[rows] = _torch.wait(_torch.start_sum(table[rows], group))
        anywhere[rows] = True
    return total, anywhere


@functools.cache
def _operator() -> Any:
    operator = torch.library.custom_op(_torch.SUM_OF_ROWS, _sum, mutates_args=())
    operator.register_fake(
        lambda table, used, *_: (torch.empty_like(table), torch.empty_like(used))
    )
    return operator
