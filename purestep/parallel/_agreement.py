"""What ranks must have in common: within a ``tensor`` group the batch, and everywhere the metrics.

The ranks of such a group compute one forward pass together. And a step adds up the ranks' meters
by their places, not by their names.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Sequence

from purestep import _torch
from purestep._hosts import Hosts
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.selection import as_array
from purestep._values.tree import Tree


def require_same_batches(hosts: Hosts, checksums: Sequence[object]) -> None:
    """``checksums`` has one of each rank's batch."""
    for rank, checksum in enumerate(checksums):
        first = rank - rank % hosts.tp_size
        if checksum != checksums[first]:
            raise ValueError(
                f"Ranks {first} and {rank} slice the same layers, but have different batches. Use "
                "ps.data.batches(..., parallel=parallel), or split the data by parallel.data_rank "
                "and parallel.data_size in place of rank and size."
            )


def compare_batches(hosts: Hosts, batch: Tree) -> None:
    """In a step, traced or not."""
    if tracer().makes_graph:
        arrays = list(map(tracer().peek, tree.tensors(batch)))
    else:
        arrays = [as_array(tensor.cpu()) for tensor in tree.tensors(batch)]
    own = [zlib.crc32(array.tobytes()) for array in arrays if array is not None]
    with _torch.unobserved():
        checksums = hosts.gather(own)
    require_same_batches(hosts, checksums)


def other_names(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"Only some ranks report the metric {tree.listing(map(repr, names))}, so the step cannot "
        "add it up. Report the same names on every rank, with ps.Mean(0.0, 0) where one has "
        "nothing to say."
    )


class SameNames:
    """Compares the names before the first collective. Later it would make the hosts wait."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._odd: list[str] | None = None

    def __call__(self, names: Collection[str]) -> None:
        if self._odd is None and names:
            with _torch.unobserved():  # it is no part of a trace
                everyone = self._hosts.gather(set(names))
            self._odd = sorted(set.union(*everyone) - set.intersection(*everyone))
        if self._odd:
            raise other_names(self._odd)
