"""Checkpoints: when they are due, at the end, and after an error."""

from __future__ import annotations

import contextlib
from typing import Any

from purestep._checkpoint import frozen
from purestep._checkpoint.run_directory import NONFINITE, RunDirectory
from purestep._loop.observers import Observers
from purestep._loop.observers.agenda import Agenda
from purestep._loop.observers.divergence import Divergence
from purestep._loop.observers.metrics import Metrics
from purestep._loop.progress import Progress
from purestep._loop.resuming import Launch
from purestep._loop.survivor import save_alone
from purestep._module.gathering import placement_of
from purestep._values import tree
from purestep._values.selection import all_finite
from purestep._values.state import is_donated
from purestep.hooks import Hook, Run

_HURRIED = 1.0  # seconds in which a write that is given up may clear its files away


class Saving(Hook):
    """Saves the state, and what every observer keeps. A run that goes on does not wait for it."""

    def __init__(
        self,
        progress: Progress,
        directory: RunDirectory,
        observers: Observers,
        agenda: Agenda,
        metrics: Metrics,
        divergence: Divergence,
        launch: Launch,
    ) -> None:
        self._launch = launch
        self._progress = progress
        self._directory = directory
        self._observers = observers
        self._agenda = agenda
        self._metrics = metrics
        self._divergence = divergence
        progress.run._write = directory.write

    def on_start(self, run: Run) -> None:
        self._saved_at = self._progress.place
        if not self._progress.should_stop():
            self._directory.expect(self._progress.current)

    def on_step(self, run: Run) -> None:
        if self._agenda.saves and self._progress.epoch_goes_on:  # or else with the epoch's end
            self._save(run, wait=self._progress.should_stop())
        else:
            self._check()

    def on_epoch_end(self, run: Run) -> None:
        # Data without a length shows its end only after its last step has been saved.
        if self._agenda.saves or self._saved_at.step == run.step:
            self._save(run, wait=self._progress.should_stop())
        else:
            self._check()

    def on_end(self, run: Run) -> None:
        try:
            self._end(run)
        finally:
            self._directory.close(_HURRIED)

    def state_dict(self) -> dict[str, Any]:
        return {"launch": self._launch}

    def _end(self, run: Run) -> None:
        if self._progress.error is not None:
            self._rescue(run, self._progress.error)
            return
        try:
            self._save(run)
        except Exception as error:
            self._progress.fail(error)
            self._rescue(run, error)
            raise

    def _check(self) -> None:
        if self._directory.in_flight is not None:
            self._directory.in_flight.check()

    def _save(self, run: Run, wait: bool = True) -> None:
        self._metrics.read()
        if self._saved_at != self._progress.place:
            self._directory.save(run.state, self._observers.state_dict(), wait=wait)
        elif wait:
            self._directory.finish()
        self._saved_at = self._progress.place
        self._agenda.saves = False

    def _rescue(self, run: Run, error: BaseException) -> None:
        """Save what there is to save, and say so on the error."""
        if not self._progress.outlives(error):
            return
        try:
            self._land(error)
            if not self._progress.is_united:  # a checkpoint takes all processes
                rank = self._progress.hosts.rank
                device = self._progress.device
                error.add_note(save_alone(run, self._directory, rank, device))
            elif not is_donated(self._progress.current):
                self._save_if_sound(run, error)
        except Exception as failure:
            if self._progress.is_united and self._progress.hosts.size > 1:
                self._progress.hosts.fail(failure)  # or the others would wait for this one's part
            if type(failure) is not type(error):
                error.add_note(f"Saving the run failed too: {type(failure).__name__}: {failure}")

    def _land(self, error: BaseException) -> None:
        """Ends the write in flight, which may be all that there is to resume from."""
        write = self._directory.in_flight
        if write is None:
            return
        try:
            if self._progress.is_united:
                self._directory.finish()
            else:
                write.wait_alone()
                write.check()
        except Exception as failure:
            self._saved_at = self._saved_at._replace(step=-1)
            if type(failure) is not type(error):
                error.add_note(f"A checkpoint failed too: {type(failure).__name__}: {failure}")
        self._directory.close()

    def _save_if_sound(self, run: Run, error: BaseException) -> None:
        with contextlib.suppress(FloatingPointError):
            self._metrics.read()
        state = self._progress.current
        is_bad = not all_finite(frozen.trainable(state))
        if self._progress.hosts.agree(is_bad)[0] if placement_of(state) else is_bad:
            return  # a hand-written step that keeps bad updates
        self._save(run)
        if run.step:
            error.add_note(f"The last good state, of step {run.step}, is in {run.run_dir}.")
        if isinstance(error, FloatingPointError) and self._divergence.last_step_was_bad:
            folder = self._directory.path / NONFINITE
            batch = self._progress.latest_batch
            # The step changed no weights, so only its randomness needs winding back.
            before = run.state.replace(step=run.step - 1)
            self._directory.write(folder, before, {"batch": batch, "leaves": tree.leaves(batch)})
            error.add_note(
                f"To find the cause: ps.debug.explain(step, *ps.debug.load({str(folder)!r}, "
                "like=state))"
            )
