"""Passes over data with a state that is cut over a mesh, in which every call takes all ranks."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from purestep._values import tree
from purestep._values.tree import Tree
from purestep.data._sources import fingerprint_of
from purestep.parallel._batch_check import require_same_batches
from purestep.parallel._hosts import Hosts


def in_lockstep(hosts: Hosts, batches: Iterator[Tree]) -> Iterator[tuple[Tree, bool]]:
    """Each batch, and whether it counts. A rank that has run out goes on with an old one."""
    latest: list[Tree] = []

    def fetch() -> int | None:
        for batch in batches:
            latest[:] = [batch]
            return fingerprint_of(batch) if hosts.partners > 1 else 0
        return None

    is_first = True
    while set(marks := hosts.attempt(fetch)) != {None}:
        require_same_batches(hosts, marks)
        if is_first and None in marks:  # some rank has no old batch either
            offers = hosts.gather(tree.to_device(latest, torch.device("cpu")))
            latest[:] = latest or next(filter(None, offers))
        is_first = False
        yield latest[0], marks[hosts.rank] is not None
