"""A checkpoint as one rank of some mesh sees it, whichever mesh has written it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from purestep._checkpoint import migration, pieces, tiles
from purestep._checkpoint.frozen import Digests, LeftOut
from purestep._checkpoint.pieces import Saved
from purestep._checkpoint.storage import CheckpointError
from purestep._checkpoint.tensor_file import Sharded, Stored, fill
from purestep._checkpoint.tiles import Tiled
from purestep._module.gathering import placement_of
from purestep._values.placement import Cut, Grid
from purestep._values.ranks import is_shard
from purestep._values.transform_state import BLOCK, SCALES
from purestep.optim import _small_moments


def in_pieces_of(like: Any, saved: Saved) -> Saved:
    """With each tensor cut as ``like`` has it, so that the rest of loading knows of no mesh."""
    saved = saved._replace(shared=migration.with_parts_of(like, saved.shared, saved.version))
    placement = placement_of(like)
    if placement is None and saved.mesh is None:
        return saved
    cuts, grid = (placement.cuts, placement.grid) if placement else ({}, Grid.of((1, 1, 1), 0))
    flat = {path for path, leaf in pieces.saved_leaves(like).items() if is_shard(leaf)}
    is_rearranged = saved.mesh != (placement and grid.sizes)
    if is_rearranged:
        saved = _without_blocks(saved)
    done: dict[int, Any] = {}  # a frozen weight is its own average, and must stay so

    def own(path: str, leaf: Any) -> Any:
        if id(leaf) not in done:
            cut = None if path in flat else cuts.get(tiles.parameter_of(path) or "")
            is_left_out = isinstance(leaf, LeftOut)
            done[id(leaf)] = (
                _frozen(path, leaf, cut, grid, saved.mesh) if is_left_out else _cut(leaf, cut, grid)
            )
        return done[id(leaf)]

    shared, *ranks = (
        {path: own(path, leaf) for path, leaf in leaves.items()}
        for leaves in (saved.shared, *saved.own)
    )
    if is_rearranged:
        _put_in_blocks(shared, pieces.saved_leaves(like))
    return saved._replace(shared=shared, own=ranks, is_rearranged=is_rearranged)


class _Decoded:
    """A piece of a moment in int8, which reads like a `Stored` in float32."""

    dtype = torch.float32

    def __init__(self, path: str, codes: Any, scales: Any) -> None:
        self._path, self._codes, self._scales = path, codes, scales
        self.shape = codes.shape

    def read(self, flat: Tensor, start: int) -> None:
        # Only the blocks that have those elements.
        first, end = start // BLOCK, -(-(start + len(flat)) // BLOCK)
        codes = torch.empty((end - first) * BLOCK, dtype=torch.int8, device="cpu")
        scales = torch.empty(end - first, dtype=torch.float32, device="cpu")
        fill(codes, _parts(self._codes), first * BLOCK)
        fill(scales, _parts(self._scales), first)
        values = _small_moments.decoded(self._path, codes, scales)
        flat.copy_(values[start - first * BLOCK :][: len(flat)])


def _parts(stored: Any) -> list[Any]:
    return stored.parts if isinstance(stored, Sharded) else [stored]


def _without_blocks(saved: Saved) -> Saved:
    """The blocks of a moment in int8 are those of a rank's piece. So another mesh needs values."""
    ranks = [saved.shared | own for own in saved.own]
    paths = [path for path in saved.shared if path + SCALES in ranks[0]]
    shared = dict(saved.shared)
    for path in paths:
        codes = shared[path]
        if not isinstance(codes, Tiled):
            shared[path] = _Decoded(path, codes, ranks[0][path + SCALES])
            continue
        decoded = [
            tile._replace(source=_Decoded(path, tile.source, ranks[tile.rank][path + SCALES]))
            for tile in codes.tiles
        ]
        shared[path] = Tiled(decoded, torch.float32, codes.shape)
    dropped = {path + SCALES for path in paths}
    shared, *own = (
        {path: leaf for path, leaf in leaves.items() if path not in dropped}
        for leaves in (shared, *saved.own)
    )
    return saved._replace(shared=shared, own=own)


def _put_in_blocks(leaves: dict[str, Any], wanted: Collection[str]) -> None:
    """Rounds this rank's piece of each moment that the state has in int8."""
    for path in [path for path in leaves if path + SCALES in wanted]:
        room = torch.empty(leaves[path].shape, dtype=torch.float32, device="cpu")
        codes, scales = _small_moments.encoded(path, fill(room, _parts(leaves[path])))
        leaves[path], leaves[path + SCALES] = Stored.of(codes), Stored.of(scales)


def _cut(leaf: Any, cut: Cut | None, grid: Grid) -> Any:
    if cut is None or not hasattr(leaf, "dtype"):
        return leaf
    if tuple(leaf.shape) == cut.shape:
        return tiles.cropped(leaf, cut.box(grid), cut.piece_shape(grid))
    # That of another model, which must not pass for a piece.
    is_lookalike = tuple(leaf.shape) == cut.piece_shape(grid)
    return Tiled([], leaf.dtype, (1, *leaf.shape)) if is_lookalike else leaf


def _frozen(path: str, leaf: LeftOut, cut: Cut | None, grid: Grid, mesh: Any) -> Any:
    """Pieces that are cut as they were are known by their digests. Others come from the store."""
    if leaf.cut == cut and (cut is None or mesh[1:] == grid.sizes[1:]):
        if cut is None:
            return leaf
        boxes = [cut.box(Grid.of(grid.sizes, rank)) for rank in cut.holders(grid)]
        digests = [leaf.digests[boxes.index(cut.box(grid))]]
        return leaf._replace(shape=cut.piece_shape(grid), digests=digests, cut=None)
    if leaf.members is not None:
        return leaf
    whole = None
    if all(digest in leaf.store for digest in leaf.digests):
        stored = [leaf.store[digest] for digest in leaf.digests]
        whole = _cut(Tiled.of(stored, leaf.cut, mesh) if leaf.cut else stored[0], cut, grid)
        sources = [tile.source for tile in whole.tiles] if isinstance(whole, Tiled) else stored
        needed = (
            (x, digest) for x, digest in zip(stored, leaf.digests, strict=True) if x in sources
        )
        if all(Digests().of(piece.load()) == digest for piece, digest in needed):
            return whole
    raise CheckpointError(
        f"The checkpoint {leaf.folder} leaves its frozen {path} out, and was saved on another "
        "mesh. Put it back beside a whole copy of its run's frozen/; or load it on the mesh that "
        "saved it, and save it again with frozen=True."
    )
