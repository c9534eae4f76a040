"""A checkpoint as one rank of some mesh sees it, whichever mesh has written it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from purestep._checkpoint import chunks, migration, moments, parts
from purestep._checkpoint.chunks import Chunked
from purestep._checkpoint.frozen import Digests, LeftOut
from purestep._checkpoint.parts import Saved
from purestep._checkpoint.storage import CheckpointError
from purestep._checkpoint.tensor_file import Stored
from purestep._module.gathering import placement_of
from purestep._values.placement import Grid, ShardSpec
from purestep._values.ranks import is_shard


def resharded_for(like: Any, saved: Saved) -> Saved:
    """With each tensor sharded and stored as ``like`` has it. The rest knows of no mesh."""
    saved = saved._replace(shared=migration.with_parts_of(like, saved.shared, saved.version))
    placement = placement_of(like)
    wanted = parts.saved_leaves(like)
    specs = placement.specs if placement else {}
    grid = placement.grid if placement else Grid.of((1, 1, 1), 0)
    is_rearranged = saved.mesh != (grid.sizes if placement else None)

    # The blocks of a moment in int8 belong to one layout, so it is decoded and then encoded again.
    converts = is_rearranged or moments.with_other_dtypes(saved.shared, wanted)
    if converts:
        saved = moments.without_blocks(saved)
    if placement is not None or saved.mesh is not None:
        # The moments of shard_optimizer are read as a stretch of the full tensor.
        flat = {path for path, leaf in wanted.items() if is_shard(leaf)}
        saved = _resharded(saved, specs, grid, flat)._replace(is_rearranged=is_rearranged)
    if not converts:
        return saved
    return saved._replace(shared=moments.stored_as(saved.shared, wanted))


def _resharded(
    saved: Saved, specs: Mapping[str, ShardSpec], grid: Grid, flat: Collection[str]
) -> Saved:
    done: dict[int, Any] = {}  # a frozen weight is its own average, and must stay so

    def own(path: str, leaf: Any) -> Any:
        if id(leaf) not in done:
            spec = None if path in flat else specs.get(chunks.parameter_of(path) or "")
            if isinstance(leaf, LeftOut):
                done[id(leaf)] = _frozen(path, leaf, spec, grid, saved.mesh)
            else:
                done[id(leaf)] = _sharded(leaf, spec, grid)
        return done[id(leaf)]

    shared, *ranks = (
        {path: own(path, leaf) for path, leaf in leaves.items()}
        for leaves in (saved.shared, *saved.own)
    )
    return saved._replace(shared=shared, own=ranks)


def _sharded(leaf: Any, spec: ShardSpec | None, grid: Grid) -> Any:
    if spec is None or not isinstance(leaf, Stored):
        return leaf
    if tuple(leaf.shape) == spec.shape:
        return chunks.cropped(leaf, spec.box(grid), spec.shard_shape(grid))
    if tuple(leaf.shape) == spec.shard_shape(grid):
        # That of another model, which must not pass for a shard. So it gets a shape that misfits.
        return Chunked([], leaf.dtype, (1, *leaf.shape))
    return leaf


def _frozen(path: str, leaf: LeftOut, spec: ShardSpec | None, grid: Grid, mesh: Any) -> Any:
    """Shards that are split as they were are known by their digests. Others come from the store."""
    if leaf.spec == spec and (spec is None or mesh[1:] == grid.sizes[1:]):
        if spec is None:
            return leaf
        boxes = [spec.box(Grid.of(grid.sizes, rank)) for rank in spec.holders(grid)]
        digests = [leaf.digests[boxes.index(spec.box(grid))]]
        return leaf._replace(shape=spec.shard_shape(grid), digests=digests, spec=None)
    if leaf.members is not None:
        return leaf

    if all(digest in leaf.store for digest in leaf.digests):
        stored = [leaf.store[digest] for digest in leaf.digests]
        full = Chunked.of(stored, leaf.spec, mesh) if leaf.spec else stored[0]
        own = _sharded(full, spec, grid)
        # This rank checks only the digests of what it reads.
        read = [chunk.source for chunk in own.chunks] if isinstance(own, Chunked) else stored
        needed = [pair for pair in zip(stored, leaf.digests, strict=True) if pair[0] in read]
        if all(Digests().of(shard.load()) == digest for shard, digest in needed):
            return own
    raise CheckpointError(
        f"The checkpoint {leaf.folder} leaves its frozen {path} out, and was saved on another "
        "mesh. Put it back beside a whole copy of its run's frozen/; or load it on the mesh that "
        "saved it, and save it again with frozen=True."
    )
