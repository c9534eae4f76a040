"""Tensors that a checkpoint has in shards, and reading just the shard that a rank needs."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._checkpoint.tensor_file import Stored, fill
from purestep._values.placement import Box, Grid, Placement, ShardSpec, as_index
from purestep._values.transform_state import SCALES

_LIKE_A_PARAMETER = re.compile(
    r"(?:params|ema|pending/(?:[^/]+/)?sums)/(.*)|opt_state/(?:.*/)?slots/(.*)/[^/]+", re.DOTALL
)


class Chunk(NamedTuple):
    """``box`` of a stored tensor, whose first element lies at ``corner`` of a larger one."""

    source: Stored
    corner: tuple[int, ...]
    box: Box
    rank: int = 0
    """The one that saved it."""


@dataclasses.dataclass(eq=False)
class Chunked(Stored):
    """A tensor that is made of chunks, and is zero where there is none."""

    chunks: list[Chunk]
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(shards: Sequence[Stored], spec: ShardSpec, sizes: tuple[int, ...]) -> Chunked:
        """From the shards of ``spec.holders``. It raises unless they cover the tensor."""
        first = Grid.of(sizes, 0)
        chunks = []
        for rank, shard in zip(spec.holders(first), shards, strict=True):
            if tuple(shard.shape) != spec.shard_shape(first) or shard.dtype != shards[0].dtype:
                raise ValueError(f"a shard of {list(shard.shape)} is not one of {list(spec.shape)}")
            box = spec.box(Grid.of(sizes, rank))
            chunks.append(Chunk(shard, tuple(side.start for side in box), box, rank))
        return Chunked(chunks, shards[0].dtype, torch.Size(spec.shape))

    def load(self) -> Tensor:
        return self._read(tuple(map(range, self.shape)))

    def read(self, flat: Tensor, start: int) -> None:
        box, before = _box_around(self.shape, start, len(flat))
        flat.copy_(self._read(box).flatten()[start - before :][: len(flat)])

    def _read(self, box: Box) -> Tensor:
        values = torch.zeros(list(map(len, box)), dtype=self.dtype, device="cpu")
        for source, corner, inside, _ in _cropped(self.chunks, box):
            values[as_index(inside)] = _read_box(source, _shifted(inside, corner))
        return values


def cropped(stored: Stored, box: Box, shape: tuple[int, ...]) -> Chunked:
    """Part of any stored tensor, padded to a shape."""
    if isinstance(stored, Chunked):
        chunks = stored.chunks
    else:
        chunks = [Chunk(stored, corner=(0,) * len(box), box=tuple(map(range, stored.shape)))]
    return Chunked(_cropped(chunks, box), stored.dtype, torch.Size(shape))


def _cropped(chunks: list[Chunk], box: Box) -> list[Chunk]:
    """The chunks as they lie in a box, whose first element is the new origin."""
    origin = tuple(side.start for side in box)
    found = []
    for source, corner, own, _ in chunks:
        pairs = zip(own, box, strict=True)
        common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if all(common):
            corner = tuple(at - by for at, by in zip(corner, origin, strict=True))
            found.append(Chunk(source, corner, _shifted(common, origin)))
    return found


def _shifted(box: Box, origin: tuple[int, ...]) -> Box:
    return tuple(
        range(side.start - by, side.stop - by) for side, by in zip(box, origin, strict=True)
    )


def _box_around(shape: tuple[int, ...], start: int, count: int) -> tuple[Box, int]:
    """The smallest box without gaps that has some elements in a row, and where it begins."""
    box = list(map(range, shape))
    before = 0
    for axis in range(len(shape)):
        stride = math.prod(shape[axis + 1 :])
        box[axis] = range((start - before) // stride, (start + count - 1 - before) // stride + 1)
        before += box[axis].start * stride
        if len(box[axis]) > 1:
            break
    return tuple(box), before


def _read_box(source: Stored, box: Box) -> Tensor:
    """Reads the one stretch of elements that covers the box."""
    strides = [math.prod(source.shape[axis + 1 :]) for axis in range(len(box))]
    first = sum(side[0] * stride for side, stride in zip(box, strides, strict=True))
    last = sum(side[-1] * stride for side, stride in zip(box, strides, strict=True))
    flat = torch.empty(last - first + 1, dtype=source.dtype, device="cpu")
    fill(flat, source, first)
    return flat.as_strided(list(map(len, box)), strides)


def parameter_of(path: str) -> str | None:
    """The parameter whose shape a leaf may have: as itself, its EMA, a moment or a sum."""
    if path.startswith("opt_state/") and path.endswith(SCALES):
        return None
    match = _LIKE_A_PARAMETER.fullmatch(path)
    return (match[1] or match[2]) if match else None


def sharded_leaves(placement: Placement | None, named: Mapping[str, Any]) -> dict[str, ShardSpec]:
    """Those of a state's leaves that are shards."""
    if placement is None:
        return {}
    specs = {path: placement.specs.get(parameter_of(path) or "") for path in named}
    return {
        path: spec
        for path, spec in specs.items()
        if spec and isinstance(named[path], Tensor) and named[path].ndim
    }


def as_entry(spec: ShardSpec) -> dict[str, Any]:
    return spec._asdict() | {"shape": list(spec.shape)}


def from_entry(entry: Mapping[str, Any]) -> ShardSpec:
    return ShardSpec(tuple(entry["shape"]), entry["tensor_axis"], entry["shard_axis"])
