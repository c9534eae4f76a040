"""Schedules: values that follow the number of updates applied so far.

A schedule is any function from that count, a float64 scalar tensor, to a number. Your own may
use ``if`` and ``math``; on a GPU, torch's operations spare a wait. A skipped update does not
advance the count.

>>> lr = optim.schedules.warmup(optim.schedules.cosine(1e-3, steps=900), steps=100)
>>> optimizer = optim.adamw(lr)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purestep._tracing.context import tracer
from purestep._values import checks
from purestep._values.scalars import as_scalar, wide_float
from purestep.optim._stateful_schedules import by_epoch, plateau, require_plain

__all__ = [
    "by_epoch",
    "by_progress",
    "constant",
    "cosine",
    "every",
    "linear",
    "multi_step",
    "plateau",
    "polynomial",
    "sequence",
    "step",
    "warmup",
]

Schedule = Callable[[Tensor | float], Tensor]


def _real(value: Tensor | float, device: torch.device | None = None) -> Tensor:
    tensor = as_scalar(value, device)
    return tensor.to(wide_float(tensor.device))


def _length(name: str, value: float) -> float:
    if checks.finite_number(name, value) == 0:
        raise ValueError(f"{name} must be above 0.")
    return value


def _fraction(count: Tensor | float, steps: float) -> Tensor:
    return (_real(count) / steps).clamp(0, 1)


def _as_schedule(value: Schedule | float, owner: str) -> Schedule:
    require_plain(value, owner)
    if not callable(value):
        return constant(value)
    return lambda count: _real(tracer().scheduled(value, _real(count)), _real(count).device)


def constant(value: float) -> Schedule:
    """Always ``value``.

    >>> float(optim.schedules.constant(0.5)(100))
    0.5
    """
    value = checks.finite_number("value", value)
    return lambda count: torch.full_like(_real(count), value)


def polynomial(start: float, end: float = 0.0, *, steps: float, power: float = 1.0) -> Schedule:
    """end + (start − end)·(1 − t/steps)^power, and ``end`` after that.

    >>> float(optim.schedules.polynomial(1.0, steps=10, power=2)(5))
    0.25
    """
    start = checks.finite_number("start", start)
    end = checks.finite_number("end", end)
    steps = _length("steps", steps)
    power = _length("power", power)
    return lambda count: end + (start - end) * (1 - _fraction(count, steps)) ** power


def linear(start: float, end: float = 0.0, *, steps: float) -> Schedule:
    """A straight line from ``start`` to ``end`` over ``steps`` updates, and ``end`` after that.

    >>> float(optim.schedules.linear(1.0, 3.0, steps=4)(1))
    1.5
    """
    return polynomial(start, end, steps=steps)


def cosine(start: float, end: float = 0.0, *, steps: float) -> Schedule:
    """end + (start − end)·(1 + cos(π·t/steps))/2, and ``end`` after that.

    >>> float(optim.schedules.cosine(0.1, steps=10)(5))
    0.05
    """
    start = checks.finite_number("start", start)
    end = checks.finite_number("end", end)
    steps = _length("steps", steps)
    return lambda count: end + (start - end) / 2 * (1 + (math.pi * _fraction(count, steps)).cos())


def step(start: float, *, every: float, factor: float = 0.1) -> Schedule:
    """start·factor^⌊t/every⌋.

    >>> float(optim.schedules.step(1.0, every=10, factor=0.5)(25))
    0.25
    """
    start = checks.finite_number("start", start)
    factor = checks.finite_number("factor", factor)
    every = _length("every", every)
    # The nudge keeps a progress of 0.3 from counting as two intervals of 0.1.
    return lambda count: start * factor ** (_real(count) / every + 1e-12).floor()


def multi_step(start: float, milestones: Sequence[float], *, factor: float = 0.1) -> Schedule:
    """``start``, times ``factor`` for each milestone that has been reached.

    >>> float(optim.schedules.multi_step(1.0, [10, 20], factor=0.5)(10))
    0.5
    """
    start = checks.finite_number("start", start)
    factor = checks.finite_number("factor", factor)
    milestones = [checks.finite_number("A milestone", milestone) for milestone in milestones]

    def schedule(count: Tensor | float) -> Tensor:
        count = _real(count)
        return start * factor ** sum((count >= m for m in milestones), torch.zeros_like(count))

    return schedule


def sequence(schedules: Sequence[Schedule | float], boundaries: Sequence[float]) -> Schedule:
    """Schedules one after another. Each takes over at its boundary, and counts from 0 there.

    >>> decay = optim.schedules.linear(1.0, steps=10)
    >>> float(optim.schedules.sequence([1.0, decay], boundaries=[100])(105))
    0.5
    """
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(
            f"sequence needs one boundary between each two schedules, but got {len(schedules)} "
            f"schedules and {len(boundaries)} boundaries."
        )
    boundaries = [checks.finite_number("A boundary", boundary) for boundary in boundaries]
    if any(a > b for a, b in itertools.pairwise(boundaries)):
        raise ValueError(f"The boundaries of sequence must rise, but are {boundaries}.")
    first, *later = (_as_schedule(schedule, "sequence") for schedule in schedules)

    def schedule(count: Tensor | float) -> Tensor:
        count = _real(count)
        value = first(count)
        for boundary, part in zip(boundaries, later, strict=True):
            value = torch.where(count >= boundary, part((count - boundary).clamp(min=0)), value)
        return value

    return schedule


def warmup(then: Schedule | float, *, steps: float, start: float = 0.0) -> Schedule:
    """A line from ``start`` to the first value of ``then`` over ``steps`` updates, then ``then``.

    >>> [float(optim.schedules.warmup(1.0, steps=2)(t)) for t in range(4)]
    [0.0, 0.5, 1.0, 1.0]
    """
    after = _as_schedule(then, "warmup")
    if checks.finite_number("steps", steps) == 0:
        return after
    return sequence([linear(start, float(after(0)), steps=steps), after], [steps])


def every(schedule: Schedule, updates: int) -> Schedule:
    """A schedule that ticks once in ``updates`` updates: schedule(⌊t/updates⌋).

    >>> float(optim.schedules.every(optim.schedules.linear(1.0, steps=4), 100)(199))
    0.75
    """
    inner = _as_schedule(schedule, "every")
    updates = checks.whole_number("updates", updates)
    return lambda count: inner((_real(count) / updates).floor())


def by_progress(schedule: Schedule, updates: int) -> Schedule:
    """A schedule over the progress in [0, 1) of a run of ``updates`` updates: schedule(t/updates).

    >>> float(optim.schedules.by_progress(optim.schedules.cosine(0.1, steps=1), 1000)(500))
    0.05
    """
    inner = _as_schedule(schedule, "by_progress")
    updates = checks.whole_number("updates", updates)
    return lambda count: inner(_real(count) / updates)
