"""A run's checkpoints: when one is due, and what can be saved after an error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from purestep._checkpoint import checkpoint, frozen
from purestep._checkpoint.run_directory import NONFINITE, RunDirectory
from purestep._hosts import finishes
from purestep._loop.progress import Place, Progress
from purestep._loop.resuming import Launch
from purestep._module.gathering import placement_of
from purestep._values import tree
from purestep._values.ranks import is_shard
from purestep._values.selection import all_finite
from purestep._values.state import is_accumulating, is_donated
from purestep._values.tree import Tree
from purestep.hooks._hook import Every, Trigger

_LONGEST_UNSAVED = Every(seconds=600)
_STREAM_STEPS = 500  # between checkpoints, on data without a length
_EMERGENCY_WRITERS = 2  # one of them outlives any single failure, and more would fill the disk
_DEVICE_PATIENCE = 10.0  # seconds
_CLEAN_UP_TIME = 1.0  # seconds in which a write that is given up may clear its files away


class Checkpointer:
    """Writes checkpoints in the background, so a run that goes on does not wait for them.

    Without a ``trigger`` one is due with each epoch and each validation, and now and then in case
    neither ever comes.

    Attributes:
        is_due: Whether a checkpoint is due, and has not been written yet.
    """

    def __init__(
        self,
        progress: Progress,
        directory: RunDirectory,
        trigger: Trigger | None,
        epoch_length: int | None,
        launch: Launch,
    ) -> None:
        self._progress = progress
        self._directory = directory
        self._has_default_schedule = trigger is None
        self._trigger = trigger or Trigger(_LONGEST_UNSAVED)
        self._may_be_endless = epoch_length is None
        self._launch = launch
        self._saved_at: Place | None = progress.place
        self.is_due = False
        progress.run._write = directory.write

    def open(self, will_train: bool) -> None:
        if will_train:
            self._directory.expect(self._progress.current)

    def close(self) -> None:
        self._directory.close(_CLEAN_UP_TIME)

    def is_due_after_step(self, validates: bool) -> bool:
        """This rank's opinion."""
        run = self._progress.run
        is_far_into_stream = self._may_be_endless and run.batch % _STREAM_STEPS == 0
        if self._has_default_schedule and (validates or is_far_into_stream):
            self._trigger.restart()
            return True
        return self._trigger.after_step(run) or self.is_due

    def note_epoch_end(self) -> None:
        run = self._progress.run
        if self._has_default_schedule:
            self._trigger.restart()
        # Data without a length shows its end only after its last step has been saved.
        replaces_one = self._saved_at is not None and self._saved_at.step == run.step
        if self._has_default_schedule or replaces_one or self._trigger.after_epoch(run):
            self.is_due = True

    def save(self, loop_state: Callable[[], dict[str, Any]], wait: bool) -> None:
        place = self._progress.place
        if self._saved_at != place:
            self._directory.save(self._progress.run.state, loop_state(), wait=wait)
        elif wait:
            self._directory.finish()
        self._saved_at = place
        self.is_due = False

    def check_write(self) -> None:
        """Raises if the write in the background has failed."""
        if self._directory.in_flight is not None:
            self._directory.in_flight.check()

    def state_dict(self) -> dict[str, Any]:
        return {"samples_since_saving": self._trigger.samples, "launch": self._launch}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trigger.samples = saved["samples_since_saving"]

    # The rest is for after an error, on which each method notes what it has kept.

    @contextlib.contextmanager
    def noting_failure(self, error: BaseException, are_ranks_in_step: bool) -> Iterator[None]:
        """A failure to save must not hide the error that has ended the run."""
        hosts = self._progress.hosts
        try:
            yield
        except Exception as failure:
            if are_ranks_in_step and hosts.size > 1:
                hosts.fail(failure)  # or the others would wait for this rank's part
            if type(failure) is not type(error):
                error.add_note(f"Saving the run failed too: {type(failure).__name__}: {failure}")

    def finish_write(self, error: BaseException, are_ranks_in_step: bool) -> None:
        """Ends the write in the background, which may be all that there is to resume from."""
        write = self._directory.in_flight
        if write is None:
            return
        try:
            if are_ranks_in_step:
                self._directory.finish()
            else:
                write.wait_alone()
                write.check()
        except Exception as failure:
            self._saved_at = None
            if type(failure) is not type(error):
                error.add_note(f"A checkpoint failed too: {type(failure).__name__}: {failure}")
        self._directory.close()

    def is_state_finite(self) -> bool:
        state = self._progress.current
        is_bad = not all_finite(frozen.trainable(state))
        if placement_of(state):  # each rank has seen only its own shards
            (is_bad,) = self._progress.hosts.agree(is_bad)
        return not is_bad

    def note_last_good_state(self, error: BaseException) -> None:
        run = self._progress.run
        if run.step:
            error.add_note(f"The last good state, of step {run.step}, is in {run.run_dir}.")

    def save_nonfinite_batch(self, error: BaseException, batch: Tree) -> None:
        """Keeps what `ps.debug.explain` needs to take the last step again."""
        run = self._progress.run
        folder = self._directory.path / NONFINITE
        # The step changed no weights, so only its randomness needs winding back.
        before = run.state.replace(step=run.step - 1)
        self._directory.write(folder, before, {"batch": batch, "leaves": tree.leaves(batch)})
        error.add_note(
            f"To find the cause: ps.debug.explain(step, *ps.debug.load({str(folder)!r}, "
            "like=state))"
        )

    def save_emergency(self, error: BaseException) -> None:
        """Saves what this rank has without the others.

        It is not one of the run's checkpoints: those need every rank's dataloader state.
        """
        newest = checkpoint.saved_steps(self._directory.path)[-1:]
        restart = f"from {newest[0]}" if newest else "from the start, as it has no checkpoint"
        note = (
            f"A checkpoint takes all ranks, so this run, now at step {self._progress.run.step}, "
            f"restarts {restart}."
        )
        error.add_note(f"{note} {self._write_emergency()}".strip())

    def _write_emergency(self) -> str:
        """Returns a sentence on what is kept or lost, or none if the rank has nothing to offer."""
        run = self._progress.run
        rank = self._progress.hosts.rank
        if rank >= _EMERGENCY_WRITERS or not run.step:
            return ""
        if is_donated(run._state):
            return f"Rank {rank}'s state is lost: it was donated to the step that failed."
        if placement_of(run._state):  # it has only its own shards
            return ""
        if not finishes(self._progress.device, _DEVICE_PATIENCE):
            return f"Rank {rank}'s state is lost: its GPU is still waiting for the others."
        state = run.state.replace(ranks=None)
        if not all_finite(frozen.trainable(state)):
            return ""

        folder = self._directory.path / f"rescued-rank-{rank}"
        if is_accumulating(state) or any(map(is_shard, tree.flatten(state, is_shard)[0])):
            # Other ranks hold the rest of the pending gradients, or of the moments.
            weights = state.replace(opt_state=None, pending=None, grads_state=None)
            self._directory.write(folder, weights, None)
            return (
                "The latest weights are kept, without the optimizer's state: "
                f"ps.load({str(folder)!r}, like=init(), weights_only=True)"
            )
        self._directory.write(folder, state, None)
        return f"The latest state is kept: ps.load({str(folder)!r}, like=init())"
