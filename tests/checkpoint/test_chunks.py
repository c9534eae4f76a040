"""Any piece of a tensor can be read from the pieces of any other mesh."""

import math
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from purestep._checkpoint import tensor_file
from purestep._checkpoint.chunks import Chunked, cropped
from purestep._checkpoint.tensor_file import InFile, fill
from purestep._values.placement import Grid, ShardSpec


@st.composite
def specs(draw, shape):
    axes = st.integers(0, len(shape) - 1)
    tensor_axis, shard_axis = draw(st.none() | axes), draw(st.none() | axes)
    dividing = [n for n in (1, 2, 3) if tensor_axis is None or shape[tensor_axis] % n == 0]
    sizes = 1, draw(st.integers(1, 4)), draw(st.sampled_from(dividing))
    return ShardSpec(shape, tensor_axis, shard_axis), sizes


def shard_of(whole, cut, sizes, rank):
    if cut.tensor_axis is not None:
        whole = whole.chunk(sizes[2], cut.tensor_axis)[rank % sizes[2]]
    if (axis := cut.shard_axis) is None:
        return whole
    zeros = torch.zeros_like(whole).repeat_interleave(sizes[1], axis)
    length = math.ceil(whole.shape[axis] / sizes[1])
    return torch.cat([whole, zeros], axis).narrow(axis, rank // sizes[2] * length, length)


@settings(max_examples=150)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple), st.data())
def test_shards_go_from_one_mesh_to_another(shape, data):
    whole = torch.arange(1.0, math.prod(shape) + 1).view(shape)
    (old, before), (new, after) = data.draw(specs(shape)), data.draw(specs(shape))
    stored = [InFile.of(shard_of(whole, old, before, r)) for r in old.holders(Grid.of(before, 0))]
    tiled, rank = Chunked.of(stored, old, before), data.draw(st.integers(0, math.prod(after) - 1))
    grid, expected = Grid.of(after, rank), shard_of(whole, new, after, rank)
    assert torch.equal(new.shard(whole, grid), expected) and torch.equal(tiled.load(), whole)
    with mock.patch.object(tensor_file, "BLOCK_BYTES", data.draw(st.sampled_from([4, 20, 1000]))):
        part = cropped(tiled, new.box(grid), expected.shape)
        assert torch.equal(fill(torch.empty(expected.shape), part), expected)
        start = data.draw(st.integers(0, whole.numel() - 1))
        assert torch.equal(
            fill(whole.flatten()[start:].clone().zero_(), tiled, start), whole.flatten()[start:]
        )
