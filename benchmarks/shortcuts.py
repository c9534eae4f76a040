"""What each of the CPU back end's special cases gives: the compiled step with and without it."""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat
from unittest import mock

from benchmarks import contenders, timing
from benchmarks.workloads import CPU
from purestep._jit.backends import cpu, job, one_thread
from purestep._jit.capture import search

ALL = "With all"
WITHOUT = {
    ALL: contextlib.nullcontext,
    "Formulas": lambda: mock.patch.object(search, "FORMULAS", {}),
    "Kept buffers": lambda: mock.patch.object(cpu.BufferPool, "through", lambda _, code: code),
    "One thread": lambda: mock.patch.object(one_thread, "is_tiny", lambda graph: False),
    "Channels last": lambda: mock.patch.object(cpu, "INDUCTOR_PASSES", ()),
    "Regions": lambda: mock.patch.object(job.Job, "stays_whole", lambda *_: True),
}


def _within(context: Callable[[], Any], train: timing.Contender) -> timing.Contender:
    """For every call, as a compiled step is traced again now and then, to check its graph."""

    def train_within(batches: Sequence[Any]) -> Sequence[SupportsFloat]:
        with context():
            return train(batches)

    return train_within


def _slowdowns(name: str) -> list[str]:
    workload = CPU[name]
    model, batches = workload.build()
    init, step = contenders.pure(model)
    everyone = {
        label: _within(without, timing.carrying(contenders.jitted(step), init()))
        for label, without in WITHOUT.items()
    }
    timing.check_losses(everyone, timing.learnable(batches))
    times = timing.interleaved(everyone, batches, workload.steps, rounds=61)
    # Round by round, as the machine drifts by more than most of these differences.
    ratios = ([a / b for a, b in zip(own, times[ALL], strict=True)] for own in times.values())
    return [f"{statistics.median(own):.2f}" for own in ratios]


def main() -> None:
    columns = {CPU[name].title: _slowdowns(name) for name in CPU}
    rows = list(zip(WITHOUT, *columns.values(), strict=True))
    timing.table(["Time without it", *columns], rows[1:])
