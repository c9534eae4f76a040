"""Which shard of each parameter a rank holds, on a mesh of replicas × shards × tensor."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep import pickled

Box = tuple[range, ...]
"""Part of a tensor: a range on each axis."""
_BUCKETS = 16  # or so. A rank holds four at most, so a quarter of the model


@pickled.by_name
class Axis(NamedTuple):
    """The ranks that join in a collective, and this one's place among them."""

    size: int = 1
    place: int = 0
    group: str | None = None
    """The name of their process group, or None for the default one."""


@pickled.by_name
class Grid(NamedTuple):
    """A mesh as one rank sees it. Neighbouring ranks differ in their place on ``tensor``."""

    replicas: Axis
    shards: Axis
    tensor: Axis
    world: Axis

    @staticmethod
    def of(sizes: tuple[int, ...], rank: int, groups: tuple[str | None, ...] = (None,) * 4) -> Grid:
        _, shards, tensor = sizes
        everyone = math.prod(sizes)
        places = rank // (shards * tensor), rank // tensor % shards, rank % tensor, rank
        return Grid(*map(Axis, (*sizes, everyone), places, groups))

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.replicas.size, self.shards.size, self.tensor.size


@pickled.by_name
class ShardSpec(NamedTuple):
    """How a tensor of ``shape`` is split: into slices over ``tensor``, and each slice into shards.

    All shards have one shape, so the last may be padded with zeros. None splits no axis.
    """

    shape: tuple[int, ...]
    tensor_axis: int | None
    shard_axis: int | None

    def slice_shape(self, grid: Grid) -> tuple[int, ...]:
        return _divided(self.shape, self.tensor_axis, grid.tensor.size)

    def shard_shape(self, grid: Grid) -> tuple[int, ...]:
        return _divided(self.slice_shape(grid), self.shard_axis, grid.shards.size)

    def box(self, grid: Grid) -> Box:
        """Where a rank's shard lies in the full tensor, without its padding."""
        box = list(map(range, self.shape))
        for axis, ranks in ((self.tensor_axis, grid.tensor), (self.shard_axis, grid.shards)):
            if axis is not None:
                length = -(-len(box[axis]) // ranks.size)  # rounded up
                box[axis] = box[axis][ranks.place * length : (ranks.place + 1) * length]
        return tuple(box)

    def holders(self, grid: Grid) -> list[int]:
        """The ranks of the first replica that hold each shard once."""
        shards = range(1 if self.shard_axis is None else grid.shards.size)
        slices = range(1 if self.tensor_axis is None else grid.tensor.size)
        return [shard * grid.tensor.size + place for shard in shards for place in slices]

    def shard(self, full: Tensor, grid: Grid) -> Tensor:
        return padded(full[as_index(self.box(grid))], self.shard_shape(grid))


def _divided(shape: tuple[int, ...], axis: int | None, parts: int) -> tuple[int, ...]:
    return tuple(-(-size // parts) if at == axis else size for at, size in enumerate(shape))


def as_index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A contiguous copy of a larger shape. A view would keep the full tensor alive."""
    if tensor.shape == shape:
        return tensor.clone(memory_format=torch.contiguous_format)
    ends = [end for at in reversed(range(len(shape))) for end in (0, shape[at] - tensor.shape[at])]
    return torch.constant_pad_nd(tensor, ends).contiguous()


def thriftiest_axis(shape: tuple[int, ...], parts: int) -> int:
    """The first axis whose shards need the least padding."""
    return min(range(len(shape)), key=lambda axis: math.prod(_divided(shape, axis, parts)))


def in_buckets(tensors: Mapping[str, Tensor], least: int, most: int) -> list[tuple[str, ...]]:
    """The names that travel together: all vectors first, and then the rest by module.

    Equal layers get equal buckets, so that they can share compiled code. It depends on the model
    alone, as all ranks must agree on it.
    """
    sizes = {name: t.numel() * t.itemsize for name, t in tensors.items() if t.ndim > 1}
    limit = min(max(sum(sizes.values()) // _BUCKETS, least), most)

    def size(names: tuple[str, ...]) -> int:
        return sum(sizes[name] for name in names)

    def split(names: tuple[str, ...], depth: int) -> list[tuple[str, ...]]:
        if size(names) <= limit or len(names) == 1:
            return [names]
        buckets: list[tuple[str, ...]] = []
        has_room = (
            False  # whether the last bucket holds whole modules, so that the next may join it
        )
        for _, child in itertools.groupby(names, lambda name: name.split(".")[: depth + 1]):
            parts = split(tuple(child), depth + 1)
            if has_room and len(parts) == 1 and size(buckets[-1] + parts[0]) <= limit:
                buckets[-1] += parts[0]
            else:
                buckets += parts
            has_room = len(parts) == 1
        return buckets

    return [tuple(name for name in tensors if name not in sizes), *split(tuple(sizes), 0)]


@pickled.by_name
@dataclasses.dataclass(frozen=True)
class Placement:
    """How one model lies on a mesh. It is part of the structure of a state that has shards.

    Attributes:
        specs: By parameter. Every rank has the full tensor of one that is absent.
        buckets: The names of ``specs``, as `in_buckets` groups them.
        travels_as: The dtype in which a parameter is gathered, where that is not its own.
        styles: By module, how it computes with its slices.
        once: The biases of layers whose outputs are summed, which only the first slice adds.
    """

    grid: Grid
    specs: Mapping[str, ShardSpec]
    buckets: list[tuple[str, ...]]
    travels_as: Mapping[str, torch.dtype]
    styles: Mapping[str, str]
    once: frozenset[str]

    def __post_init__(self) -> None:
        _ALIVE[id(self)] = self

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "cuts" in fields:  # as a pickle of format 3 calls them
            fields["specs"] = fields.pop("cuts")
        vars(self).update(fields)

    def __hash__(self) -> int:
        return hash(self.grid)

    @functools.cached_property
    def slice_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.slice_shape(self.grid) for name, spec in self.specs.items()}

    def copies(self, name: str) -> int:
        """The number of ranks that hold the same shard as this one."""
        if name not in self.specs:
            return self.grid.world.size
        return self.grid.world.size // len(self.specs[name].holders(self.grid))

    def shards(self, full_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's shard of each tensor."""
        return {
            name: self.specs[name].shard(full, self.grid) if name in self.specs else full
            for name, full in full_tensors.items()
        }


_ALIVE: weakref.WeakValueDictionary[int, Placement] = weakref.WeakValueDictionary()


def are_shards(named: Mapping[str, object]) -> bool:
    """Whether leaves that were taken out of a state have the names and shapes of its shards."""
    shapes = {(at.rpartition("/")[2], x.shape) for at, x in named.items() if isinstance(x, Tensor)}
    return any(
        (name, spec.shard_shape(placement.grid)) in shapes
        for placement in list(_ALIVE.values())
        if placement.grid.world.group is None  # and not an estimate's
        for name, spec in placement.specs.items()
        if spec.shard_shape(placement.grid) != spec.shape
    )


_in_force: contextvars.ContextVar[Placement | None] = contextvars.ContextVar("it", default=None)


def in_force() -> Placement | None:
    """The placement of the tensors that the running optimizer gets, or None if they are full."""
    return _in_force.get()


@contextlib.contextmanager
def _put_in_force(placement: Placement) -> Iterator[None]:
    token = _in_force.set(placement)
    try:
        yield
    finally:
        _in_force.reset(token)


def placed(placement: Placement | None) -> contextlib.AbstractContextManager[None]:
    """The context in which an optimizer runs."""
    if placement is None:
        return contextlib.nullcontext()
    return _put_in_force(placement)
