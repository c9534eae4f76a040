"""Reading the steps' metrics, many steps at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from purestep._loop.block import Block
from purestep._loop.divergence import Divergence
from purestep._loop.logs import LogWriter
from purestep._loop.progress import Progress
from purestep._loop.tally import Column
from purestep._loop.timing import Stopwatch

_MOST_UNREAD = 200


class StepMetrics:
    """Leaves metrics on the device until a log point, and then gives them to all who need them.

    Attributes:
        unread: For each step since the last log point, its metrics and this rank's examples.
    """

    def __init__(self, progress: Progress, logs: list[LogWriter], max_nonfinite: float) -> None:
        self._progress = progress
        self._logs = logs
        self.stopwatch = Stopwatch(progress.device)
        self.divergence = Divergence(max_nonfinite)
        self.unread: list[tuple[Mapping[str, Any], int]] = []

    def add(self, metrics: Mapping[str, Any], examples: int) -> None:
        self.unread.append((metrics, examples))

    def add_flush(self, metrics: Mapping[str, Any]) -> None:
        """An update without a batch counts as no step, and has no examples."""
        self._hand_out(Block([(metrics, 0)], self._progress.members).columns)

    def is_full(self) -> bool:
        return len(self.unread) >= _MOST_UNREAD

    def read(self) -> None:
        """A log point: the one place where the loop waits for the device."""
        unread = self.unread
        if not unread:
            return
        self.unread = []
        progress = self._progress
        block = Block(unread, progress.members, progress.hosts)
        times = self.stopwatch.read(len(unread), block.examples)
        self._hand_out(block.columns | times)
        self.divergence.check(block, first_step=progress.run.step - len(unread), steps=len(unread))

    def _hand_out(self, columns: Mapping[str, Column]) -> None:
        self._progress.history.add(columns)
        for log in self._logs:
            log.interval.add(columns)
