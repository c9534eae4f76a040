"""What a stateful loader's ``state_dict`` leaves out: the random generators of its workers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from purestep._values import randomness
from purestep.data._sources import loaders_in


class _Witness:
    """Runs in each worker, and raises a shared flag once the global generators have moved."""

    def __init__(self, loader: DataLoader[Any], has_drawn: Tensor) -> None:
        self.own = (loader.worker_init_fn, loader.collate_fn)
        self._has_drawn = has_drawn

    def _generators(self) -> Any:
        return torch.get_rng_state().numpy().tobytes(), randomness.host_generator_states()

    def start(self, worker: int) -> None:
        if self.own[0] is not None:
            self.own[0](worker)
        self._at_start = self._generators()

    def collate(self, examples: Any) -> Any:
        batch = self.own[1](examples)
        if not self._has_drawn and self._generators() != self._at_start:
            self._has_drawn.fill_(True)
        return batch


@contextlib.contextmanager
def witnessed(data: object) -> Iterator[Tensor | bool]:
    """Gives a flag that turns true when a worker that was started within draws a random number."""
    loaders = [loader for loader in loaders_in(data) if loader.num_workers]
    if not loaders:
        yield False
        return
    has_drawn = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
    witnesses = [_Witness(loader, has_drawn) for loader in loaders]
    try:
        for loader, witness in zip(loaders, witnesses, strict=True):
            loader.worker_init_fn = witness.start
            loader.collate_fn = witness.collate
        yield has_drawn
    finally:
        for loader, witness in zip(loaders, witnesses, strict=True):
            loader.worker_init_fn, loader.collate_fn = witness.own


def finish_loading(data: object) -> None:
    """Has torchdata's loader take up the state of a finished epoch now.

    Left to ``iter``, that draws a seed for workers which an unbroken run does not draw.
    """
    for part in loaders_in(data):
        if getattr(part, "next_iter_state", None):
            part.state_dict()  # type: ignore[attr-defined]
            part.load_state_dict({})  # type: ignore[attr-defined]
