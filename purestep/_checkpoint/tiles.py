"""Tensors that a checkpoint has in pieces, and reading just the piece that a rank needs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._checkpoint.tensor_file import Sharded, fill
from purestep._values.placement import Box, Cut, Grid, Placement, as_index
from purestep._values.transform_state import SCALES

_LIKE_A_PARAMETER = re.compile(
    r"(?:params|ema|pending/(?:[^/]+/)?sums)/(.*)|opt_state/(?:.*/)?slots/(.*)/[^/]+", re.DOTALL
)


class Tile(NamedTuple):
    """``box`` of a stored tensor, whose first element lies at ``corner`` of a larger one."""

    source: Any
    corner: tuple[int, ...]
    box: Box
    rank: int = 0
    """The one that saved it."""


class Tiled(NamedTuple):
    """A tensor that is made of tiles, and is zero where there is none. It reads like a `Stored`."""

    tiles: list[Tile]
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(pieces: Sequence[Any], cut: Cut, sizes: tuple[int, ...]) -> Tiled:
        """From the pieces of ``cut.holders``. It raises unless they cover the whole."""
        first = Grid.of(sizes, 0)
        tiles = []
        for rank, piece in zip(cut.holders(first), pieces, strict=True):
            if tuple(piece.shape) != cut.piece_shape(first) or piece.dtype != pieces[0].dtype:
                raise ValueError(f"a piece of {list(piece.shape)} is not one of {list(cut.shape)}")
            box = cut.box(Grid.of(sizes, rank))
            tiles.append(Tile(piece, tuple(side.start for side in box), box, rank))
        return Tiled(tiles, pieces[0].dtype, torch.Size(cut.shape))

    def load(self) -> Tensor:
        return self._read(tuple(map(range, self.shape)))

    def read(self, flat: Tensor, start: int) -> None:
        box, before = _box_around(self.shape, start, len(flat))
        flat.copy_(self._read(box).flatten()[start - before :][: len(flat)])

    def _read(self, box: Box) -> Tensor:
        values = torch.zeros(list(map(len, box)), dtype=self.dtype, device="cpu")
        for source, corner, inside, _ in _cropped(self.tiles, box):
            values[as_index(inside)] = _read_box(source, _shifted(inside, corner))
        return values


def cropped(stored: Any, box: Box, shape: tuple[int, ...]) -> Tiled:
    """Part of any stored tensor, padded to a shape."""
    whole = Tile(stored, (0,) * len(box), tuple(map(range, stored.shape)))
    tiles = stored.tiles if isinstance(stored, Tiled) else [whole]
    return Tiled(_cropped(tiles, box), stored.dtype, torch.Size(shape))


def _cropped(tiles: list[Tile], box: Box) -> list[Tile]:
    origin = tuple(side.start for side in box)
    found = []
    for source, corner, own, _ in tiles:
        pairs = zip(own, box, strict=True)
        common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if all(common):
            corner = tuple(at - by for at, by in zip(corner, origin, strict=True))
            found.append(Tile(source, corner, _shifted(common, origin)))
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


def _read_box(source: Any, box: Box) -> Tensor:
    strides = [math.prod(source.shape[axis + 1 :]) for axis in range(len(box))]
    first = sum(side[0] * stride for side, stride in zip(box, strides, strict=True))
    last = sum(side[-1] * stride for side, stride in zip(box, strides, strict=True))
    flat = torch.empty(last - first + 1, dtype=source.dtype, device="cpu")
    fill(flat, source.parts if isinstance(source, Sharded) else [source], first)
    return flat.as_strided(list(map(len, box)), strides)


def parameter_of(path: str) -> str | None:
    """The parameter whose shape a leaf may have: as itself, its average, a moment or a sum."""
    if path.startswith("opt_state/") and path.endswith(SCALES):
        return None
    match = _LIKE_A_PARAMETER.fullmatch(path)
    return (match[1] or match[2]) if match else None


def cut_leaves(placement: Placement | None, named: Mapping[str, Any]) -> dict[str, Cut]:
    """Those of a state's leaves that are pieces."""
    if placement is None:
        return {}
    cuts = {path: placement.cuts.get(parameter_of(path) or "") for path in named}
    return {
        path: cut
        for path, cut in cuts.items()
        if cut and isinstance(named[path], Tensor) and named[path].ndim
    }


def as_entry(cut: Cut) -> dict[str, Any]:
    return cut._asdict() | {"shape": list(cut.shape)}


def from_entry(entry: Mapping[str, Any]) -> Cut:
    return Cut(tuple(entry["shape"]), entry["tensor_axis"], entry["shard_axis"])
