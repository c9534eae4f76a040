"""The values for ``parallel=``: how the processes are arranged, before there is a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from purestep._hosts import ALONE, Hosts
from purestep._module.layout import ModuleLayout
from purestep._values.placement import Grid
from purestep.parallel._on_mesh import OnMesh
from purestep.parallel._shards import placement_for
from purestep.parallel._strategy import Strategy


@dataclasses.dataclass(frozen=True)
class DataParallel(Strategy):
    """From `purestep.parallel.data_parallel`.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        device: Where this process should put its model.
    """

    rank: int
    size: int
    device: torch.device
    shard_optimizer: bool
    exchange: torch.dtype | None
    sync_batch_norm: bool

    @property
    def data_rank(self) -> int:
        """Which share of the data this process takes."""
        return self.rank // self._grid().tensor.size

    @property
    def data_size(self) -> int:
        """The number of shares. The ranks of one ``tensor`` group take the same."""
        return self.size // self._grid().tensor.size

    def _grid(self) -> Grid:
        return Grid.of((self.size, 1, 1), self.rank)

    def home(self) -> torch.device | None:
        return self.device

    def applied_to(self, layout: ModuleLayout, accumulates: bool) -> Strategy:
        if self.size == 1:
            return self
        return OnMesh(self, self._grid(), None, Hosts(self.rank, self.size), layout, accumulates)


@dataclasses.dataclass(frozen=True)
class Mesh(DataParallel):
    """From `purestep.parallel.mesh`."""

    _axes: Grid
    _plan: Mapping[str, str] | None
    _gather: torch.dtype | None
    _is_imagined: bool = False
    """For an estimate, in which there are no other processes to ask."""

    def _grid(self) -> Grid:
        return self._axes

    @property
    def fills_meta(self) -> bool:  # type: ignore[override]
        return not self._is_imagined

    def applied_to(self, layout: ModuleLayout, accumulates: bool) -> Strategy:
        if self.size == 1:
            return self
        placement = placement_for(layout, self._axes, self._plan, self._gather)
        hosts = ALONE
        if not self._is_imagined:
            hosts = Hosts(self.rank, self.size, self._axes.tensor.size)
        return OnMesh(self, self._axes, placement, hosts, layout, accumulates)
