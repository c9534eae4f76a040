"""A step adds up the ranks' meters by their places, so all ranks must report the same ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from purestep import _torch
from purestep._hosts import Hosts
from purestep._values import tree


def other_names(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"Only some ranks report the metric {tree.listing(map(repr, names))}, so the step cannot "
        "add it up. Report the same names on every rank, with ps.Mean(0.0, 0) where one has "
        "nothing to say."
    )


class SameNames:
    """Compares the names before the first exchange. Later, the hosts would wait for each other."""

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
