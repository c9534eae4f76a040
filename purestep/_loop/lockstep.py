"""Passes over data with a state that is cut over a mesh, in which every call takes all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from purestep._hosts import Hosts
from purestep._values import tree
from purestep._values.tree import Tree
from purestep.data._sources import fingerprint_of
from purestep.parallel._batch_check import require_same_batches

T = TypeVar("T")


def in_lockstep(
    hosts: Hosts, function: Callable[[int, Tree], T], batches: Iterator[Tree]
) -> list[T]:
    """The function of each numbered batch. A rank that has run out goes on with an old one."""
    latest: list[Tree] = []
    results: list[T] = []
    marks: list[int | None] = []

    def call_and_fetch() -> int | None:
        if marks:
            result = function(len(results), latest[0])
            results.extend([] if marks[hosts.rank] is None else [result])
        for batch in batches:
            latest[:] = [batch]
            if hosts.partners > 1:
                return fingerprint_of(batch)
            return 0
        return None

    while set(found := hosts.attempt(call_and_fetch)) != {None}:
        require_same_batches(hosts, found)
        if not marks and None in found:  # some rank has no old batch either
            offers = hosts.gather(tree.to_device(latest, torch.device("cpu")))
            latest[:] = latest or next(filter(None, offers))
        marks = found
    return results
