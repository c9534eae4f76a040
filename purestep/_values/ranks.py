"""A process's place among those that train together, and its share of a tensor."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._values import tree
from purestep._values.placement import Placement


@tree.node
class Ranks:
    """In the state of a run on several processes. It is never saved.

    ``active`` is false while this rank has run out of data, and only keeps the others company.
    With a ``placement``, the state has only this rank's shards of the parameters.
    """

    active: Tensor
    rank: int = tree.static()
    size: int = tree.static()
    placement: Placement | None = tree.static(default=None)

    @property
    def tp_size(self) -> int:
        """The number of neighbouring ranks that compute one batch together."""
        if self.placement is None:
            return 1
        return self.placement.grid.tensor.size


@tree.node
class Shard:
    """One rank's part of a flattened tensor. All parts are equally long, so the last are padded.

    Their length is a multiple of ``block``.
    """

    values: Tensor
    shape: tuple[int, ...] = tree.static()
    rank: int = tree.static()
    size: int = tree.static()
    block: int = tree.static(default=1)

    @staticmethod
    def of(full: Tensor, rank: int, size: int, block: int = 1) -> Shard:
        shard = Shard(full, tuple(full.shape), rank, size, block)
        return shard.holding(shard.part_of(full).clone())

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def length(self) -> int:
        return part_length(self.shape, self.size * self.block) * self.block

    @property
    def start(self) -> int:
        return self.rank * self.length

    def part_of(self, full: Tensor) -> Tensor:
        """The same part of another tensor."""
        length = self.length
        part = full.reshape(-1)[self.start : self.start + length]
        if len(part) == length:
            return part
        return F.pad(part, (0, length - len(part)))

    def holding(self, values: Tensor) -> Shard:
        return Shard(values, self.shape, self.rank, self.size, self.block)


def part_length(shape: tuple[int, ...], size: int) -> int:
    return -(-math.prod(shape) // size)


def is_shard(value: object) -> bool:
    return type(value) is Shard
