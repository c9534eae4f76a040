"""Schedules that need their count's value in Python, as one operator of a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.opaque import call_opaque
from purestep._values import schedule_count
from purestep._values.randomness import host_generator_states
from purestep._values.scalars import as_scalar

Schedule = Callable[[Tensor], Any]
NAME = "schedule"
_numbers: dict[int, tuple[int, Schedule]] = {}
"""A number for each schedule by its id. It holds the schedule too, so that the id stays its own."""


class Trial(NamedTuple):
    """What a trace cannot see of a schedule.

    Attributes:
        looks_up: It looks its count up in a dict or a set, where no traced tensor is ever found.
        draws: It draws random numbers, which as one operator it would do without the step's seed.
    """

    looks_up: bool = False
    draws: bool = False


def tried(schedule: Schedule, dtype: torch.dtype) -> Trial:
    """Calls a user's schedule once, with a real count of 0."""
    if schedule_count.is_our_own(schedule):
        return Trial()
    lookups = []

    class Watched(schedule_count.Count):
        def __hash__(self) -> int:
            lookups.append(True)
            return super().__hash__()

    # A schedule that fails here, say with a table on a GPU, is left to the trace.
    with _torch.outside_the_trace(), contextlib.suppress(Exception):
        before = host_generator_states(), torch.get_rng_state().tolist()
        schedule_count.value_at(schedule, torch.zeros((), dtype=dtype, device="cpu"), Watched)
        after = host_generator_states(), torch.get_rng_state().tolist()
        return Trial(bool(lookups), before != after)
    return Trial()


def as_operator(schedule: Schedule, count: Tensor) -> Tensor:
    """The graph calls the schedule at each of its runs, with the real count."""
    number, _ = _numbers.setdefault(id(schedule), (len(_numbers), schedule))

    def value(count: Tensor, _: object) -> Tensor:
        return as_scalar(schedule_count.value_at(schedule, count.cpu()), None)

    return call_opaque(f"{NAME} {number}", value, count, ())
