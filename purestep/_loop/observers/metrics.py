"""Reading the steps' metrics, many steps at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from purestep._loop.observers.agenda import Agenda
from purestep._loop.observers.divergence import Divergence
from purestep._loop.observers.logs import Channel
from purestep._loop.observers.timing import Stopwatch
from purestep._loop.progress import Progress
from purestep._loop.tally import Block, Tally
from purestep.hooks import Hook, Run

_LONGEST_BLOCK = 200


class Metrics(Hook):
    """Feeds the epoch's meters, the loggers' and `Divergence`, and writes the logs that are due."""

    def __init__(
        self,
        progress: Progress,
        agenda: Agenda,
        stopwatch: Stopwatch,
        divergence: Divergence,
        channels: list[Channel],
    ) -> None:
        self._progress = progress
        self._agenda = agenda
        self._stopwatch = stopwatch
        self._divergence = divergence
        self._channels = channels

    def on_step(self, run: Run) -> None:
        if self._agenda.logs or len(self._progress.unread) >= _LONGEST_BLOCK:
            self.read()
        for channel in self._channels:
            channel.after_metrics(run)

    def finish(self, run: Run) -> None:
        """Logs what is left at the run's end, before its last validation."""
        self.read()
        for channel in self._channels:
            channel.write_interval(run.step)

    def read(self) -> None:
        """A log point: the one place where the loop waits for the device."""
        progress = self._progress
        unread = self._progress.unread
        if unread:
            progress.unread = []
            block = Block(unread, progress.members, progress.hosts)
            self.add(block.columns | self._stopwatch.read(len(unread), block.examples))
            self._divergence.check(block, progress.run.step - len(unread), len(unread))

    def add(self, columns: Mapping[str, Any]) -> None:
        own = {self._progress.tally, self._progress.since_entry}  # they may be the same
        for tally in (*own, *(channel.interval for channel in self._channels)):
            tally.add(columns)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._progress.run.history, "epoch": self._progress.tally.meters}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._progress.tally = Tally(saved["epoch"])
        self._progress.run.history = saved["history"]
