"""Deciding, with all processes at once, what is due."""

from __future__ import annotations

from typing import Any

from purestep._loop.observers.logs import Channel
from purestep._loop.observers.signals import DeferredSignals
from purestep._loop.position import Position
from purestep._loop.progress import Progress
from purestep._values.state import TrainState
from purestep.hooks import Run
from purestep.hooks._hook import Cadence, Hook


class Agenda(Hook):
    """Whether to stop, log and save. Clocks and signals differ, so one process's wish binds all.

    Attributes:
        logs: Whether this step is a log point.
        saves: Whether a checkpoint is due, and has not been written yet.
    """

    def __init__(
        self,
        progress: Progress,
        signals: DeferredSignals,
        position: Position,
        channels: list[Channel],
        checkpoints: Cadence,
    ) -> None:
        self._progress, self._signals, self._position = progress, signals, position
        self._channels, self._checkpoints = channels, checkpoints
        self.logs = self.saves = False

    def _agree(self, run: Run, *wishes: bool) -> list[bool]:
        self._signals.report_workers()
        stop, signal, *agreed = self._progress.hosts.agree(
            run._stopping, self._signals.has_come, *wishes
        )
        self._progress.halting = stop or signal
        if signal:
            self._signals.join()
        return agreed

    def on_start(self, run: Run) -> None:
        self._agree(run)

    def on_epoch_start(self, run: Run) -> None:
        self._agree(run)

    def on_step(self, run: Run) -> None:
        for channel in self._channels:
            channel.is_due = channel.cadence.after_step(run)
        self.logs, self.saves, self._progress.epoch_goes_on = self._agree(
            run,
            any(channel.is_due for channel in self._channels),
            self._checkpoints.after_step(run) or self.saves,
            not self._position.has_ended(),
        )

    def revise(self, state: TrainState) -> TrainState:
        self._progress.hosts.sums()  # no process ends the epoch if another's hook has raised
        return state

    def on_epoch_end(self, run: Run) -> None:
        self._agree(run)
        self.saves |= self._checkpoints.after_epoch(run)

    def state_dict(self) -> dict[str, Any]:
        return {"samples_since_saving": self._checkpoints.samples}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._checkpoints.samples = saved["samples_since_saving"]
