"""What the steps of this thread have cost so far. Whoever wants to know reads it twice."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import torch


class _Spent(threading.local):
    """Totals that only grow.

    Attributes:
        flops: Of the products and convolutions that compiled graphs have run.
        skipped_flops: Of those that they have left out, as no result needed them.
        compiling: Seconds of tracing and compiling.
        replays: Of CUDA graphs.
        on_section: If any, it is told the name of each part of a step as that begins.
    """

    flops = skipped_flops = replays = 0
    compiling = 0.0
    on_section: Callable[[str | None], None] | None = None


spent = _Spent()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    before = spent.compiling
    started = time.perf_counter()
    try:
        yield
    finally:
        spent.compiling = before + time.perf_counter() - started


class Labels:
    """An ``on_section`` that opens a range in torch's profiler for each. None closes the last."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._range = contextlib.ExitStack()

    def __call__(self, name: str | None) -> None:
        if name != self._name:
            self._range.close()
            self._name = name
            if name is not None:
                self._range.enter_context(torch.profiler.record_function(name))
