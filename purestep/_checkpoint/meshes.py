"""A checkpoint as one rank of some mesh sees it, whichever mesh has written it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from purestep._checkpoint import migration, moments, pieces, tiles
from purestep._checkpoint.frozen import Digests, LeftOut
from purestep._checkpoint.pieces import Saved
from purestep._checkpoint.storage import CheckpointError
from purestep._checkpoint.tiles import Tiled
from purestep._module.gathering import placement_of
from purestep._values.placement import Cut, Grid
from purestep._values.ranks import is_shard


def in_pieces_of(like: Any, saved: Saved) -> Saved:
    """With each tensor cut and stored as ``like`` has it. The rest of loading knows of no mesh."""
    saved = saved._replace(shared=migration.with_parts_of(like, saved.shared, saved.version))
    placement = placement_of(like)
    wanted = pieces.saved_leaves(like)
    if placement:
        cuts = placement.cuts
        grid = placement.grid
    else:
        cuts = {}
        grid = Grid.of((1, 1, 1), 0)
    is_rearranged = saved.mesh != (placement and grid.sizes)
    converts = is_rearranged or moments.with_other_dtypes(saved.shared, wanted)
    if converts:
        saved = moments.without_blocks(saved)
    if placement is not None or saved.mesh is not None:
        flat = {path for path, leaf in wanted.items() if is_shard(leaf)}
        saved = _cut_anew(saved, cuts, grid, flat)._replace(is_rearranged=is_rearranged)
    if not converts:
        return saved
    return saved._replace(shared=moments.stored_as(saved.shared, wanted))


def _cut_anew(saved: Saved, cuts: Mapping[str, Cut], grid: Grid, flat: Collection[str]) -> Saved:
    done: dict[int, Any] = {}  # a frozen weight is its own average, and must stay so

    def own(path: str, leaf: Any) -> Any:
        if id(leaf) not in done:
            cut = None
            if path not in flat:
                cut = cuts.get(tiles.parameter_of(path) or "")
            is_left_out = isinstance(leaf, LeftOut)
            if is_left_out:
                done[id(leaf)] = _frozen(path, leaf, cut, grid, saved.mesh)
            else:
                done[id(leaf)] = _cut(leaf, cut, grid)
        return done[id(leaf)]

    shared, *ranks = (
        {path: own(path, leaf) for path, leaf in leaves.items()}
        for leaves in (saved.shared, *saved.own)
    )
    return saved._replace(shared=shared, own=ranks)


def _cut(leaf: Any, cut: Cut | None, grid: Grid) -> Any:
    if cut is None or not hasattr(leaf, "dtype"):
        return leaf
    if tuple(leaf.shape) == cut.shape:
        return tiles.cropped(leaf, cut.box(grid), cut.piece_shape(grid))
    # That of another model, which must not pass for a piece.
    is_lookalike = tuple(leaf.shape) == cut.piece_shape(grid)
    if not is_lookalike:
        return leaf
    return Tiled([], leaf.dtype, (1, *leaf.shape))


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
        sources = stored
        if isinstance(whole, Tiled):
            sources = [tile.source for tile in whole.tiles]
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
