"""Validation: when it is due, and what follows from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from purestep import optim
from purestep._loop import waits
from purestep._loop.held_out import HeldOut, shared_parts
from purestep._loop.observers import Observers
from purestep._loop.observers.logs import Channel
from purestep._loop.observers.metrics import Metrics
from purestep._loop.observers.users import UserHooks
from purestep._loop.position import Position
from purestep._loop.progress import Progress
from purestep._loop.tally import Tally
from purestep._values.state import TrainState
from purestep.data._sources import has_own_state
from purestep.hooks import Hook, Run
from purestep.hooks._hook import Cadence
from purestep.hooks._monitors import unreported
from purestep.optim._stateful_schedules import monitored_names


class ValidationClock(Hook):
    """Finds that a validation is due. It stays due, in checkpoints too, until it has been done."""

    def __init__(self, progress: Progress, cadence: Cadence) -> None:
        self._progress = progress
        self._cadence = cadence
        every = cadence.every
        progress.run._validate_every = every.epochs or 1
        progress.run._follows_epochs = every.epochs is not None

    def on_step(self, run: Run) -> None:
        self._progress.is_validation_due |= self._cadence.after_step(run)

    def on_validation(self, run: Run) -> None:
        self._cadence.restart()  # or a validation that outlasts the interval would never pause

    def on_epoch_end(self, run: Run) -> None:
        if self._progress.has_validated_epoch:
            self._cadence.restart()

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        if progress.run._follows_epochs:
            return {}
        own = {"samples": self._cadence.samples, "is_due": progress.is_validation_due}
        return {"validation": own | {"meters": progress.recent.meters}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        progress = self._progress
        if not progress.run._follows_epochs:
            # In a run that followed epochs until now, the last entry is from the last epoch's end.
            own = saved.get("validation", {"samples": 0, "is_due": False, "meters": saved["epoch"]})
            self._cadence.samples = own["samples"]
            progress.is_validation_due = own["is_due"]
            progress.recent = Tally(own["meters"])


class Validation(Hook):
    """Evaluates when it is due and at the run's end, and tells plateau schedules and observers.

    One that is due at an epoch's last step waits for `revise`, and is told with the epoch's end.
    """

    def __init__(
        self,
        progress: Progress,
        held_out: HeldOut,
        position: Position,
        metrics: Metrics,
        users: UserHooks,
        channels: list[Channel],
        observers: Observers,
    ) -> None:
        self._progress = progress
        self._held_out = held_out
        self._position = position
        self._metrics = metrics
        self._users = users
        self._observers = observers
        self._channels = channels
        readers: Mapping[str, object] = {
            **{name: data for name, (_, data) in held_out.sets.items()},
            **users.validation_data(),
        }
        self._shared = [
            part
            for name, data in (() if progress.run._follows_epochs else readers.items())
            for part in shared_parts(data, position.data, name)
        ]

    def on_start(self, run: Run) -> None:
        progress = self._progress
        length = self._position.length
        # An error or a signal came between a step and its validation.
        if progress.is_validation_due and not run._has_failed:
            (progress.epoch_goes_on,) = progress.hosts.agree(length is None or run.batch < length)
            self.on_step(run)

    def on_step(self, run: Run) -> None:
        progress = self._progress
        if progress.is_validation_due and progress.epoch_goes_on:
            self._metrics.read()
            if self._shared:
                self._position.note_place()
            progress.current = self._reported(self._evaluated(self._users.prepare(run.state)))
            for part in self._shared:  # validation has set them to another epoch
                if callable(getattr(part, "set_epoch", None)) and not has_own_state(part):
                    part.set_epoch(run.epoch)
            progress.add_entry()
            self._observers.on_validation(run)

    def revise(self, state: TrainState) -> TrainState:
        progress = self._progress
        run = self._progress.run
        if not run._follows_epochs:
            if not progress.is_validation_due:
                return state
            return self._reported(self._evaluated(state))
        if not self._held_out.sets:
            return self._reported(state)
        if (run.epoch + 1) % run._validate_every:
            return state
        state = self._reported(self._evaluated(state))
        progress.is_validation_due = True  # as `end_epoch` is to find it
        return state

    def on_end(self, run: Run) -> None:
        """The run is saved by now, so one that goes on later never knows of this validation."""
        progress = self._progress
        if progress.error is not None:
            return
        self._metrics.finish(run)
        if not progress.since_entry.meters:
            return
        if run._follows_epochs:
            validates = self._held_out.sets and (progress.is_finished() or progress.is_out_of_time)
        else:
            validates = progress.is_finished() or not run._has_failed  # a signal does not wait
        if not validates:
            progress.unfinished = [progress.summary()]
            return
        progress.current = self._evaluated(self._users.prepare(run.state))
        saved = run.history
        run.history = list(run.history)
        run._is_final = True
        try:
            progress.add_entry()
            self._observers.on_validation(run)
        finally:
            progress.unfinished = run.history[len(saved) :]
            run.history = saved

    @waits.interrupted_after(waits.DATA)
    def _evaluated(self, state: TrainState) -> TrainState:
        self._progress.validation = self._held_out.tally(state, self._show)
        self._show(None, 0, None)
        return state

    def _show(self, name: str | None, done: int, total: int | None) -> None:
        for channel in self._channels:
            channel.show_validation(name, done, total)

    def _reported(self, state: TrainState) -> TrainState:
        monitored = monitored_names(state)
        if not monitored:
            return state
        summary = self._progress.summary()
        for name in monitored:
            if name not in summary:
                raise unreported("A plateau schedule", name, summary)
        return optim.report(state, summary)
