"""The count that a user's schedule gets: a tensor that Python can also use as a number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Count(Tensor):
    """A schedule written for ``LambdaLR`` may round its count, index with it or look it up.

    A plain tensor refuses the first two, and no dict would find it. Results of arithmetic on a
    count are counts too.
    """

    def __hash__(self) -> int:
        return hash(float(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self), digits)

    def __index__(self) -> int:
        if not float(self).is_integer():
            raise TypeError(f"A schedule uses {float(self)} as an index. Round it with int().")
        return int(self)


def is_our_own(schedule: object) -> bool:
    """Whether a schedule is built in, and so computes with tensors alone."""
    return getattr(schedule, "__module__", "") == "purestep.optim.schedules"


def value_at(schedule: Callable[[Tensor], Any], count: Tensor, cls: type[Count] = Count) -> Any:
    """A schedule's value for a count. ``cls`` is the kind of `Count` that a user's gets."""
    if is_our_own(schedule):
        return schedule(count)  # these need no number, and are quicker without a subclass
    value = schedule(count.as_subclass(cls))
    if not isinstance(value, Count):
        return value
    return value.as_subclass(Tensor)
