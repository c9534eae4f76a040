"""Sharding a model over a mesh, and each gradient like its parameter."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from purestep import _torch
from purestep._module.layout import ModuleLayout, held
from purestep._module.lookups import sparse_tables
from purestep._tracing.context import Collective, tracer
from purestep._values.placement import (
    Grid,
    Placement,
    ShardSpec,
    in_buckets,
    padded,
    thriftiest_axis,
)
from purestep._values.rows import Gradient, Rows, times
from purestep._values.scalars import divisor, wide_float
from purestep.parallel import _tensor_plan
from purestep.parallel._collectives import start_summing, summed, summed_rows

_LEAST_BYTES = 2**14
_MOST_BYTES = 2**29
_MOST_BYTES_OF_A_RANK = 2**22  # a longer message would travel hardly faster


def placement_for(
    layout: ModuleLayout, grid: Grid, plan: Mapping[str, str] | None, gather: torch.dtype | None
) -> Placement | None:
    """None if every rank holds the full model. Scalars, complex and sparse weights stay full."""
    if grid.shards.size == grid.tensor.size == 1:
        return None
    params = held(layout.params)
    tables = sparse_tables(layout)
    trainable = layout.trainable()
    styles, axes, once = _tensor_plan.resolved(layout, plan, grid.tensor.size)
    specs = {}
    for name, param in params.items():
        spec = ShardSpec(tuple(param.shape), axes.get(name), None)
        can_shard = param.numel() > 1 and not param.is_complex() and name not in tables
        if grid.shards.size > 1 and can_shard:
            axis = thriftiest_axis(spec.slice_shape(grid), grid.shards.size)
            spec = spec._replace(shard_axis=axis)
        if spec.tensor_axis is not None or spec.shard_axis is not None:
            specs[name] = spec
    # A master weight is rounded to the module's dtype for the forward pass in any case.
    travels_as = {name: params[name].dtype for name in trainable if params[name].itemsize < 4}
    if gather is not None:
        travels_as |= {name: gather for name in specs if params[name].dtype is torch.float32}
    most = min(_MOST_BYTES_OF_A_RANK * grid.shards.size * grid.tensor.size, _MOST_BYTES)
    buckets = in_buckets({name: params[name] for name in specs}, _LEAST_BYTES, most)
    return Placement(grid, specs, buckets, travels_as, styles, once)


def scattered(
    placement: Placement,
    grads: Mapping[str, Gradient],
    weight: Tensor,
    trained: Mapping[str, Tensor],
    tables: Collection[str],
    via: torch.dtype | None,
) -> tuple[dict[str, Gradient], Tensor]:
    """The reduce-scatter: this rank's shard of the mean gradient, and the weight behind that."""
    weight = weight.to(wide_float(weight.device))
    shards = placement.grid.shards
    specs = placement.specs
    has_examples = weight != 0
    names = _used_anywhere(placement, grads, has_examples, trained)
    total = start_summing(weight, over=shards, early=True)()
    # Divided first, so that a gradient fits half precision whenever one batch's would.
    share = weight / divisor(total)

    def own(name: str) -> Tensor:
        grad = grads.get(name)
        if grad is None:
            return trained[name].new_zeros(placement.slice_shapes.get(name, trained[name].shape))
        dense = grad.to_dense() if isinstance(grad, Rows) else grad
        return torch.where(has_examples, times(dense, share), 0)

    found: dict[str, Gradient] = {}
    for bucket in reversed(placement.buckets):  # as the backward pass finishes them
        for dtype in dict.fromkeys(trained[name].dtype for name in bucket if name in names):
            some = [name for name in bucket if name in names and trained[name].dtype is dtype]
            rows = [
                _by_shard(own(name).to(via or dtype), specs[name], shards.size) for name in some
            ]
            flat = (torch.cat(rows, 1) if len(rows) > 1 else rows[0]).flatten().contiguous()
            started = _torch.start_scatter(flat, shards.size, shards.group)
            tracer().note_collective(started, Collective.SCATTER, tuple(some))
            parts = _torch.wait(started).split([row.shape[1] for row in rows])
            for name, part in zip(some, parts, strict=True):
                found[name] = part.view(trained[name].shape).to(dtype)

    unsharded = [name for name in names if name not in specs]
    found |= summed({name: own(name) for name in unsharded if name not in tables}, over=shards)
    for name in filter(tables.__contains__, unsharded):
        grad = grads.get(name)
        used = has_examples.expand(len(trained[name]))
        if not isinstance(grad, Tensor):
            if grad is None:
                index = torch.zeros(0, dtype=torch.int64)
            else:
                index = grad.index
            used = torch.zeros_like(used).index_put((index.to(used.device),), has_examples)
        table, used = summed_rows(own(name), used.contiguous(), shards)
        found[name] = table if isinstance(grad, Tensor) else Rows.masking(table, used)
    return {name: found[name] for name in names}, total


def _used_anywhere(
    placement: Placement, grads: Collection[str], has_examples: Tensor, trained: Collection[str]
) -> dict[str, None]:
    if tracer().makes_graph:  # jit sees to it that all ranks' graphs send the same
        return {name: None for name in trained if name in grads}
    own = torch.tensor([name in grads for name in trained], device=has_examples.device)
    counts = summed((own & has_examples).int(), over=placement.grid.shards).tolist()
    return {name: None for name, count in zip(trained, counts, strict=True) if count}


def _by_shard(grad: Tensor, spec: ShardSpec, shards: int) -> Tensor:
    """A matrix with each rank's shard as a row."""
    axis = spec.shard_axis
    assert axis is not None
    lacking = -grad.shape[axis] % shards
    if lacking:
        grad = padded(grad, tuple(n + lacking * (at == axis) for at, n in enumerate(grad.shape)))
    return grad.unflatten(axis, (shards, -1)).movedim(axis, 0).reshape(shards, -1)
