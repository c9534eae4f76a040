"""The ranks of one ``tensor`` group compute one forward pass together, so they need one batch."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from purestep import _torch
from purestep._hosts import Hosts
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.selection import as_array
from purestep._values.tree import Tree


def require_same_batches(hosts: Hosts, marks: Sequence[object]) -> None:
    """``marks`` has a checksum of each rank's batch."""
    for rank, mark in enumerate(marks):
        if mark != marks[first := rank - rank % hosts.partners]:
            raise ValueError(
                f"Ranks {first} and {rank} slice the same layers, but have different batches. Use "
                "ps.data.batches(..., parallel=parallel), or split the data by parallel.data_rank "
                "and parallel.data_size in place of rank and size."
            )


def compare_batches(hosts: Hosts, batch: Tree) -> None:
    """In a step, traced or not."""
    read = tracer().peek if tracer().makes_graph else lambda tensor: as_array(tensor.cpu())
    arrays = [array for array in map(read, tree.tensors(batch)) if array is not None]
    with _torch.unobserved():
        marks = hosts.gather([zlib.crc32(array.tobytes()) for array in arrays])
    require_same_batches(hosts, marks)
