"""When something is active."""

from __future__ import annotations

import dataclasses
import functools
import operator

import torch
from torch import Tensor

from purestep._values import checks
from purestep._values.context import Context


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """The calls whose step and epoch both lie in their [start, end), and (step + 1) % every == 0.

    >>> window = ps.Window(start_step=2, end_step=5, every=2)
    >>> [t for t in range(8) if window.contains(ps.Context(torch.tensor(t), torch.tensor(0)))]
    [3]
    """

    start_step: int | None = None
    end_step: int | None = None
    start_epoch: int | None = None
    end_epoch: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        checks.whole_number("every", self.every)
        for unit in ("step", "epoch"):
            start = getattr(self, f"start_{unit}")
            end = getattr(self, f"end_{unit}")
            start = checks.whole_number(f"start_{unit}", start or 0, least=0)
            if end is not None:
                checks.whole_number(f"end_{unit}", end, least=start)

    def contains(self, context: Context) -> Tensor:
        """Whether a call is in the window, as a tensor on the host."""
        tests = []
        if self.every > 1:
            tests.append(context.step % self.every == self.every - 1)
        for count, start, end in (
            (context.step, self.start_step, self.end_step),
            (context.epoch, self.start_epoch, self.end_epoch),
        ):
            if start:
                tests.append(count >= start)
            if end is not None:
                tests.append(count < end)
        if tests:
            return functools.reduce(operator.and_, tests)
        return torch.tensor(True, device="cpu")


def has_closed(window: Window, context: Context) -> bool:
    """Whether no later call is in the window either."""
    ends = (context.step, window.end_step), (context.epoch, window.end_epoch)
    return any(end is not None and count >= end for count, end in ends)
