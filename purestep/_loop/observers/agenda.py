"""Deciding, with all processes at once, what is due."""

from __future__ import annotations

import time
from typing import Any

from purestep._loop.observers.logs import Channel
from purestep._loop.observers.signals import DeferredSignals
from purestep._loop.position import Position
from purestep._loop.progress import Progress
from purestep._values.state import TrainState
from purestep.hooks import Every, Run
from purestep.hooks._hook import Cadence, Hook

_STREAM_STEPS = 500
_LONGEST_UNSAVED = Every(seconds=600)


class UsualCheckpoints(Cadence):
    """With each epoch and each validation, and now and then in case neither ever comes."""

    def __init__(self, progress: Progress, position: Position) -> None:
        super().__init__(_LONGEST_UNSAVED)
        self._progress = progress
        self._may_be_endless = position.length is None

    def after_step(self, run: Run) -> bool:
        is_far = self._may_be_endless and run.batch % _STREAM_STEPS == 0
        if is_far or self._progress.is_validation_due:
            self.restart()
            return True
        return super().after_step(run)

    def after_epoch(self, run: Run) -> bool:
        self.restart()
        return True


class Agenda(Hook):
    """Whether to stop, log, validate and save. Clocks and signals differ, so one wish binds all.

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
        checkpoints: Cadence | None,
        validations: Cadence,
        deadline: float,
    ) -> None:
        self._progress = progress
        self._signals = signals
        self._position = position
        self._channels = channels
        self._validations = validations
        self._deadline = deadline
        self._checkpoints = checkpoints or UsualCheckpoints(progress, position)
        self.logs = self.saves = False

    def _agree(self, run: Run, *wishes: bool) -> list[bool]:
        self._signals.report_workers()
        stop, signal, is_late, *agreed = self._progress.hosts.agree(
            run._stopping, self._signals.has_come, time.monotonic() >= self._deadline, *wishes
        )
        self._progress.halting = stop or signal or is_late
        self._progress.is_out_of_time = is_late and not signal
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
        progress = self._progress
        if self._validations.every.seconds is not None:  # the hooks have taken time too
            progress.is_validation_due |= self._validations.after_step(run)
        progress.is_validation_due, self.logs, self.saves, progress.epoch_goes_on = self._agree(
            run,
            progress.is_validation_due,
            any(channel.is_due for channel in self._channels),
            self._checkpoints.after_step(run) or self.saves,
            not self._position.has_ended(),
        )

    def revise(self, state: TrainState) -> TrainState:
        self._progress.hosts.sums()  # no process ends the epoch if another's hook has raised
        return state

    def on_validation(self, run: Run) -> None:
        self._agree(run)

    def on_epoch_end(self, run: Run) -> None:
        self._agree(run)
        self.saves |= self._checkpoints.after_epoch(run)

    def state_dict(self) -> dict[str, Any]:
        return {"samples_since_saving": self._checkpoints.samples}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._checkpoints.samples = saved["samples_since_saving"]
