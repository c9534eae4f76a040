"""The training loop, and the order of its work: step, hooks, log, validate, save."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from purestep._loop.feed import Feed
from purestep._loop.logs import LogWriter
from purestep._loop.progress import Progress, StepFn
from purestep._loop.ranks import ErrorSync
from purestep._loop.saving import Checkpointer
from purestep._loop.signals import NEVER, DeferredSignals, interrupted_after
from purestep._loop.state_dicts import UserObjects
from purestep._loop.step_metrics import StepMetrics
from purestep._loop.user_hooks import UserHooks
from purestep._loop.validation import Validation
from purestep._values.state import is_accumulating
from purestep._values.tree import Tree


@dataclasses.dataclass
class Loop:
    """One call of `fit`.

    Attributes:
        flush: The step's function that applies pending gradients, if it has one.
        errors: Tells the other ranks of an error.
        objects: The hooks, loggers and compiled steps whose state a checkpoint keeps.
        checkpoints: None without a ``run_dir``.
        deadline: When to stop, by ``time.monotonic``.
        is_halting: Whether a hook, a signal or the deadline, on any rank, has ended the run.
        is_out_of_time: Whether the deadline has.
    """

    step: StepFn
    flush: StepFn | None
    progress: Progress
    feed: Feed
    hooks: UserHooks
    metrics: StepMetrics
    logs: list[LogWriter]
    validation: Validation
    checkpoints: Checkpointer | None
    objects: UserObjects
    signals: DeferredSignals
    errors: ErrorSync
    deadline: float
    is_halting: bool = False
    is_out_of_time: bool = False

    def run(self) -> None:
        """Trains until the run ends. An error or a signal is raised once all is saved."""
        with self.signals.deferred():
            try:
                with self._sharing_errors():
                    self._start()
                    self._train_and_save()
                    self._finish()
            finally:
                self._close()

    def _start(self) -> None:
        self.feed.open()
        for log in self.logs:  # before the hooks, which may log
            log.open(self.progress.run)
        self.hooks.on_start()
        if self.checkpoints is not None:
            self.objects.check()
        self._sync()

        # The run may have been saved between a step and its validation.
        if self.validation.is_due and not self.progress.run._has_failed:
            (epoch_goes_on,) = self.progress.hosts.agree(self.feed.has_more())
            if epoch_goes_on:
                self._validate()

    def _train_and_save(self) -> None:
        try:
            if self.checkpoints is not None:
                self.checkpoints.open(will_train=not self._should_stop())
            while not self._should_stop():
                self._train_epoch()
            self._save(wait=True)
        except BaseException as error:
            self._rescue(error)
            raise
        finally:
            if self.checkpoints is not None:
                self.checkpoints.close()
            self.feed.leave()  # now, as the last validation or a hook may read the same data

    def _train_epoch(self) -> None:
        """Returns at the epoch's end, or when the run should stop."""
        run = self.progress.run
        if run.batch == 0:
            self.hooks.on_epoch_start()
            self._sync()
            if self._should_stop():
                return

        for batch in self.feed.rest_of_epoch():
            if self._should_stop():  # the data is longer than its length said
                return
            self._take_step(batch)
            self.hooks.on_step()
            is_log_point, epoch_goes_on = self._agree_on_what_is_due()
            self._log(is_log_point)
            if not epoch_goes_on:  # then the epoch's end validates and saves
                continue
            if self.validation.is_due:
                self._validate()
            self._save_if_due()
            if self._should_stop():
                return

        self._end_epoch()

    def _take_step(self, batch: Tree) -> None:
        feed = self.feed
        self.metrics.stopwatch.start(feed.fetch_time)
        result = self.errors.call(self.step, self.progress.current, batch)
        self.metrics.stopwatch.stop()

        self.progress.count_step(result)
        feed.mark_used(batch)
        if self.hooks.need_last_batch:
            self.progress.note_last_batch(batch, feed.fetch_time)
        self.metrics.add(self.progress.run.metrics, feed.own_examples)

        # Before any hook can raise, so that the checkpoint of a failed run still has it due.
        self.validation.check_trigger()
        if self.hooks.watch_steps:  # one may read the same data, and so move its position
            feed.position.note_place()

    def _agree_on_what_is_due(self) -> tuple[bool, bool]:
        """Returns whether this step is a log point, and whether the epoch goes on."""
        run = self.progress.run
        validation = self.validation
        checkpoints = self.checkpoints
        for log in self.logs:
            log.check_trigger(run)
        if validation.trigger.every.seconds is not None:  # the hooks have taken time too
            validation.check_trigger()

        validates, logs, saves, epoch_goes_on = self._sync(
            validation.is_due,
            any(log.is_due for log in self.logs),
            checkpoints is not None and checkpoints.is_due_after_step(validation.is_due),
            not self.feed.position.has_ended(),
        )
        validation.is_due = validates
        if checkpoints is not None:
            checkpoints.is_due = saves
        return logs, epoch_goes_on

    def _log(self, is_log_point: bool) -> None:
        if is_log_point or self.metrics.is_full():
            self.metrics.read()
        for log in self.logs:
            log.on_step(self.progress.run)

    def _validate(self) -> None:
        """A validation within an epoch."""
        progress = self.progress
        self.metrics.read()
        with self.feed.sharing(self.validation.shared_with_training):
            state = self.hooks.prepare_validation(progress.run.state)
            self.validation.evaluate(state)
            progress.current = self.validation.report_to_schedules(state)
        self._announce_validation()

    def _announce_validation(self) -> None:
        self.progress.history.add_entry()
        self.validation.restart()
        self._after_a_pause()
        for log in self.logs:
            log.on_validation(self.progress.run)
        self.hooks.on_validation()
        self._sync()

    def _end_epoch(self) -> None:
        progress = self.progress
        run = progress.run
        self.metrics.read()
        self._flush()  # first, so that hooks revise an updated state
        state = self.hooks.revise(run.state, before_validation=self.validation.is_due)
        state, has_validated = self.validation.end_epoch(state)

        progress.end_epoch(state, has_validated)
        if has_validated:
            self.validation.restart()
        self.feed.position.end_epoch()
        self._after_a_pause()

        for log in self.logs:
            log.on_epoch_end(run)
        self.hooks.on_epoch_end(has_validated)
        self._sync()
        if self.checkpoints is not None:
            self.checkpoints.note_epoch_end()
        self._save_if_due()

    def _flush(self) -> None:
        """Applies the gradients that an accumulation still holds."""
        progress = self.progress
        if not is_accumulating(progress.current):
            return
        if self.flush is None:
            raise TypeError(
                "Gradients are pending at the epoch's end, but this step has no flush() to apply "
                "them. If it wraps a step from make_step, set wrapper.flush = step.flush. To carry "
                "them into the next epoch, set wrapper.flush = lambda state: (state, {})."
            )
        # Kept at once, as the call may have taken the old state's memory, and a hook may raise.
        progress.current, metrics = self.errors.call(self.flush, progress.current)
        self.metrics.add_flush(metrics)

    def _after_a_pause(self) -> None:
        """Validation is no part of a step's time, and its loader may have started workers."""
        self.metrics.stopwatch.pause()
        self.signals.guard_workers()

    def _save_if_due(self) -> None:
        if self.checkpoints is None:
            return
        if self.checkpoints.is_due:
            self._save(wait=self._should_stop())
        else:
            self.checkpoints.check_write()

    @interrupted_after(NEVER)
    def _save(self, wait: bool, error: BaseException | None = None) -> None:
        if self.checkpoints is not None:
            self.metrics.read()
            self.checkpoints.save(lambda: self.state_dict(error), wait)

    @interrupted_after(NEVER)
    def _rescue(self, error: BaseException) -> None:
        """Saves what there is to save after an error."""
        self._share(error)
        if self.checkpoints is None or not self.signals.allow_clean_up(error):
            return
        with self.checkpoints.noting_failure(error, self.errors.are_ranks_in_step):
            self.checkpoints.finish_write(error, self.errors.are_ranks_in_step)
            if not self.errors.are_ranks_in_step:  # a checkpoint takes all ranks
                self.checkpoints.save_emergency(error)
                return
            if self.progress.latest_state() is None:
                return
            with contextlib.suppress(FloatingPointError):
                self.metrics.read()
            if not self.checkpoints.is_state_finite():  # a hand-written step may keep bad updates
                return
            self._save(wait=True, error=error)
            self.checkpoints.note_last_good_state(error)
            if isinstance(error, FloatingPointError) and self.metrics.divergence.last_step_was_bad:
                self.checkpoints.save_nonfinite_batch(error, self.feed.latest_batch)

    @interrupted_after(NEVER)
    def _finish(self) -> None:
        """Logs and validates the steps that the history does not cover yet.

        The run is saved by now, so a run that goes on later never knows of this validation.
        """
        progress = self.progress
        self.metrics.read()
        for log in self.logs:
            log.write_interval(progress.run.step)
        if not progress.history.since_entry.meters:
            return
        if not self.validation.is_due_at_the_end(self.is_out_of_time):
            progress.history.unfinished = [progress.history.summary()]
            return

        state = self.hooks.prepare_validation(progress.run.state)
        self.validation.evaluate(state)
        progress.current = state
        with progress.history.provisional():
            self._announce_validation()

    @interrupted_after(NEVER)
    def _close(self) -> None:
        try:
            with self._sharing_errors():
                self.hooks.on_end()
                self.errors.part()
        finally:
            for log in reversed(self.logs):
                log.close()
            self.feed.close()

    def _should_stop(self) -> bool:
        return self.is_halting or self.progress.is_finished()

    def _sync(self, *wishes: bool) -> list[bool]:
        """A sync point: the ranks agree whether to stop, and on each wish. One rank's binds all."""
        run = self.progress.run
        self.signals.report_workers()
        is_late = time.monotonic() >= self.deadline
        stop, signal, is_late, *agreed = self.progress.hosts.agree(
            run._stopping, self.signals.has_come, is_late, *wishes
        )
        self.is_halting = stop or signal or is_late
        self.is_out_of_time = is_late and not signal
        if signal:
            self.signals.join()
            run._has_failed = True
        return agreed

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._share(error)
            raise

    def _share(self, error: BaseException) -> None:
        """An error ends the run. The other ranks get it too, if they can still be reached."""
        run = self.progress.run
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        run._has_failed |= not is_clean_exit
        place = self.progress.place, run.batch, len(self.metrics.unread)
        self.errors.share(error, place, can_wait=self.signals.allow_clean_up(error))

    def state_dict(self, error: BaseException | None) -> dict[str, Any]:
        """What a checkpoint holds beside the state. The keys are part of its format.

        If an ``error`` is ending the run, a user's object that cannot be saved is left out.
        """
        assert self.checkpoints is not None
        return {
            **self.validation.state_dict(),
            **self.objects.state_dict(error),
            **self.progress.history.state_dict(),
            **self.metrics.divergence.state_dict(),
            **self.feed.state_dict(error),
            **self.checkpoints.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        assert self.checkpoints is not None
        self.validation.load_state_dict(saved)
        self.objects.load_state_dict(saved)
        self.progress.history.load_state_dict(saved)
        self.metrics.divergence.load_state_dict(saved)
        self.feed.load_state_dict(saved)
        self.checkpoints.load_state_dict(saved)
