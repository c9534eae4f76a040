"""All-gathers: from the shards in a state to the tensors that a module takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import Collective, tracer
from purestep._values import tree
from purestep._values.placement import Axis, Placement
from purestep._values.state import TrainState


def placement_of(state: object) -> Placement | None:
    """None unless it is a state that holds shards."""
    if isinstance(state, TrainState) and state.ranks:
        return state.ranks.placement
    return None


def slices(placement: Placement | None, params: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """What a forward pass gets: each parameter gathered over the shards.

    Here all are gathered at once. `jit` moves each bucket to where it is needed.
    """
    if placement is None:
        return params
    _check(placement, params)
    grid = placement.grid
    specs = placement.specs
    found = dict(params)
    tracer().in_lockstep(grid.world)
    for number, names in _alike(placement, params, placement.travels_as):
        if grid.shards.size > 1:
            sent = [params[n].to(placement.travels_as.get(n, params[n].dtype)) for n in names]
            started = _start(sent, grid.shards)
            if number:  # the vectors are few, and used everywhere
                tracer().note_collective(started, Collective.FETCH, number)
            for name, part in zip(names, _finish(started, sent, grid.shards), strict=True):
                whole = _joined(part, specs[name].shard_axis, placement.slice_shapes[name])
                found[name] = whole.to(params[name].dtype)
    if grid.tensor.place:
        found |= {name: torch.zeros_like(found[name]) for name in placement.once}
    return found


def full_tensors(placement: Placement | None, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All-gathers tensors that are sharded like the parameters of their names. On all ranks."""
    found = dict(shards)
    if placement is None:
        return found
    grid = placement.grid
    specs = placement.specs
    for _, names in _alike(placement, shards, {}):
        over_shards = {n: (specs[n].shard_axis, placement.slice_shapes[n]) for n in names}
        over_tensor = {n: (specs[n].tensor_axis, specs[n].shape) for n in names}
        for ranks, ways in ((grid.shards, over_shards), (grid.tensor, over_tensor)):
            ways = {name: way for name, way in ways.items() if way[0] is not None}
            if ways:
                sent = [found[name] for name in ways]
                parts = zip(ways, _finish(_start(sent, ranks), sent, ranks), strict=True)
                found |= {name: _joined(part, *ways[name]) for name, part in parts}
    return found


def in_turn(placement: Placement | None, names: Iterable[str]) -> list[list[str]]:
    """Some names in groups whose wholes a rank has room for."""
    left = dict.fromkeys(names)
    if placement is None:
        return [list(left)]
    groups = [[name for name in bucket if name in left] for bucket in placement.buckets]
    return list(filter(None, [*groups, [name for name in left if name not in placement.specs]]))


def with_writes(
    placement: Placement | None,
    params: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    written: dict[str, Tensor],
) -> dict[str, Tensor]:
    """The shards of those ``given`` slices that a forward pass has written to."""
    if placement is None:
        return written

    def shard(name: str, tensor: Tensor) -> Tensor:
        if name not in placement.specs:
            return tensor
        spec = placement.specs[name]
        shape = placement.slice_shapes[name]
        return spec._replace(shape=shape, tensor_axis=None).shard(tensor, placement.grid)

    # What the module got may have been rounded on its way, or zeroed.
    return {
        name: torch.where(shard(name, new == given[name]), params[name], shard(name, new))
        for name, new in written.items()
    }


def _check(placement: Placement, params: Mapping[str, Tensor]) -> None:
    if _torch.under_func_transform() or any(param.requires_grad for param in params.values()):
        raise ValueError(
            "A state that is sharded over a mesh cannot be mapped or differentiated through. Use "
            "ps.parallel.data_parallel(), or leave parallel= out."
        )
    shapes = {name: spec.shard_shape(placement.grid) for name, spec in placement.specs.items()}
    odd = [n for n in shapes if n not in params or params[n].shape != shapes[n]]
    if odd:
        raise ValueError(
            f"state.params must hold this rank's shard of {tree.listing(odd)}. To start from "
            "other weights, use init(weights=folder) or ps.load."
        )


def _alike(
    placement: Placement, tensors: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
) -> Iterator[tuple[int, list[str]]]:
    """Each bucket's number, with its names of one dtype."""
    for number, bucket in enumerate(placement.buckets):
        kinds = {name: dtypes.get(name, tensors[name].dtype) for name in bucket if name in tensors}
        for dtype in dict.fromkeys(kinds.values()):
            yield number, [name for name in kinds if kinds[name] is dtype]


def _start(sent: list[Tensor], ranks: Axis) -> Tensor:
    flats = [tensor.reshape(-1) for tensor in sent]
    flat = torch.cat(flats) if len(flats) > 1 else flats[0]
    return _torch.start_gather(flat.contiguous(), ranks.size, ranks.group)


def _finish(started: Tensor, sent: list[Tensor], ranks: Axis) -> list[Tensor]:
    """For each tensor, those of all ranks on a new first axis."""
    rows = _torch.wait(started).view(ranks.size, -1)
    start = 0
    parts = []
    for tensor in sent:
        parts.append(rows.narrow(1, start, tensor.numel()).view(ranks.size, *tensor.shape))
        start += tensor.numel()
    return parts


def _joined(stack: Tensor, axis: int | None, shape: tuple[int, ...]) -> Tensor:
    assert axis is not None
    stack = stack.movedim(0, axis).contiguous()
    return stack.flatten(axis, axis + 1).narrow(axis, 0, shape[axis]).contiguous()
