"""Where a run stands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from purestep._hosts import hosts_of
from purestep._loop.tally import Tally
from purestep._values.state import (
    CURSOR,
    TrainState,
    counter,
    first_seed,
    is_donated,
    population_size,
)
from purestep._values.tree import Tree
from purestep.hooks._hook import LastBatch, Run

StepFn = Callable[..., tuple[TrainState, Mapping[str, Any]]]


class Place(NamedTuple):
    seed: int
    step: int
    epoch: int


class Progress:
    """The `Run` that hooks see, and beside it what the loop's own observers tell each other.

    Attributes:
        own_examples: Of the latest batch, on this process.
        unread: The metrics and ``own_examples`` of the steps since the last log point.
        halting: Whether a hook or a signal, on any process, has asked to stop.
        tally: The meters of the epoch so far.
        recent: Those since the last validation, if validations do not follow epochs.
        validation: Those of a validation that is not in the history yet.
        is_validation_due: Whether one was found due, and is not in the history yet.
        has_validated_epoch: Whether the latest epoch ended with one.
        is_out_of_time: Whether the limit in seconds has passed, on any process.
        unfinished: The history's entry for the steps after its last one, at the run's end.
        error: What is ending the run, during ``on_end``.
        is_hurried: Whether the user has asked not to wait for a checkpoint.
        is_united: Whether all processes stood at the same place when an error ended the run.
    """

    def __init__(
        self, state: TrainState, run_dir: Path | None, epochs: float, steps: float
    ) -> None:
        self.run = Run(state, run_dir)
        self._epochs = epochs
        self._steps = steps
        self._has_checked_step = False
        self.device = state.device
        self.members = population_size(state)
        self.seed = first_seed(state)
        self.hosts = hosts_of(state)
        self.latest_batch: Tree = None
        self.own_examples = 0
        self.fetch_time = 0.0
        self.keeps_last_batch = False
        self.halting = False
        self.epoch_goes_on = True
        self.tally = Tally()
        self.recent = Tally()
        self.validation = Tally()
        self.is_validation_due = self.has_validated_epoch = self.is_out_of_time = False
        self.unread: list[tuple[Mapping[str, Any], int]] = []
        self.unfinished: list[dict[str, float]] = []
        self.error: BaseException | None = None
        self.is_hurried = False
        self.is_united = self.hosts.size == 1
        self._has_parted = self.hosts.size == 1

    @property
    def current(self) -> TrainState:
        """The state as the step left it. ``state`` adds the place in the epoch, at a cost."""
        return self.run._state

    @current.setter
    def current(self, state: TrainState) -> None:
        self.run._state = state

    def latest_state(self) -> TrainState | None:
        """After an error. None if the step that failed has taken the state's memory."""
        state = self.current
        if is_donated(state):
            return None
        # An interrupt may have come after a step, and before the run had counted it.
        batch = self.run.batch + int(state.step) - self.run.step
        return state.replace(counters=state.counters | {CURSOR: counter(batch)})

    @property
    def place(self) -> Place:
        return Place(self.seed, self.run.step, self.run.epoch)

    def expect(self, epoch_length: int | None) -> None:
        epochs = max(self._epochs - self.run.epoch, 1e-9)
        whole = math.inf if epoch_length is None else epoch_length
        end = min(self._steps, self.run.step - self.run.batch + epochs * whole)
        self.run.total_steps = None if math.isinf(end) else max(int(end), self.run.step)

    def is_finished(self) -> bool:
        return self.run.epoch >= self._epochs or self.run.step >= self._steps

    def should_stop(self) -> bool:
        return self.halting or self.is_finished()

    def outlives(self, error: BaseException) -> bool:
        """Whether to end in order. Without a folder, Ctrl-C is not held back, and means at once."""
        is_deferred = self.run.run_dir is not None and not self.is_hurried
        return is_deferred or isinstance(error, Exception)

    def fail(self, error: BaseException) -> None:
        """An error ends the run. The other processes get it too, if they can still be reached."""
        self.error = error
        self.run._has_failed |= not isinstance(error, SystemExit) or bool(error.code)
        if not self._has_parted:
            self._has_parted = True
            if self.outlives(error) and self.hosts.fail(error):
                places = self.hosts.gather((self.place, self.run.batch, len(self.unread)))
                self.is_united = len(set(places)) == 1

    def part(self) -> None:
        """The processes' last meeting, so that none returns while another raises."""
        if not self._has_parted:
            self.hosts.sums()
            self._has_parted = True

    def exchanging(self, step: StepFn) -> StepFn:
        """If the step raises, the other processes wait in its exchange, and cannot be told."""

        def guarded(*arguments: Any) -> Any:
            try:
                return step(*arguments)
            except BaseException:
                self._has_parted = True
                raise

        return step if self.hosts.size == 1 else guarded

    def record(self, batch: Tree, result: tuple[TrainState, Mapping[str, Any]]) -> None:
        """The step has taken a batch."""
        if not self._has_checked_step:
            self._check(result)
        run = self.run
        run._state, metrics = result
        run.step = run.step + 1
        run.batch = run.batch + 1
        self.latest_batch = batch
        if self.keeps_last_batch:
            metrics = dict(metrics)
            if "last_batch" not in metrics:
                raise TypeError(
                    "A hook needs the last batch, so with observe=True the step must report "
                    "metrics['last_batch'] = {'sample': batch, 'output': found.output}."
                )
            seen = metrics.pop("last_batch")
            losses = {n.removesuffix("/loss"): v for n, v in metrics.items() if n.endswith("/loss")}
            loss = metrics.get("loss", losses)
            run.last_batch = LastBatch(batch, seen["sample"], seen["output"], loss, self.fetch_time)
        run.metrics = metrics
        self.unread.append((metrics, self.own_examples))

    def _check(self, result: Any) -> None:
        self._has_checked_step = True
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[0], TrainState) and isinstance(result[1], Mapping)):
            raise TypeError("step(state, batch) must return the next state and a dict of metrics.")
        if int(result[0].step) != self.run.step + 1:
            raise ValueError(
                f"The step took state.step from {self.run.step} to {int(result[0].step)}, but fit "
                "needs one step for each batch. Add 1 to it in your step, and do not scan it."
            )

    @property
    def since_entry(self) -> Tally:
        """The meters of the steps that the history does not cover yet."""
        if self.run._follows_epochs:
            return self.tally
        return self.recent

    def summary(self) -> dict[str, float]:
        """The history's next entry, so far."""
        run = self.run
        epoch = run.epoch if run.batch else run.epoch - 1  # that of the latest step
        place = {"epoch": float(epoch), "step": float(run.step)}
        return place | self.since_entry.values(self.members) | self.validation.values(self.members)

    def add_entry(self) -> None:
        self.run.history.append(self.summary())
        self.run.meters = self.since_entry.meters | self.validation.meters
        self.recent = Tally()
        self.validation = Tally()
        self.is_validation_due = False

    def end_epoch(self, state: TrainState) -> None:
        run = self.run
        self.has_validated_epoch = self.is_validation_due
        whole = Tally(self.tally.meters | self.validation.meters)
        if run._follows_epochs or self.is_validation_due:
            self.add_entry()
        if run._follows_epochs:
            run._last_epoch = run.history[-1]
        else:
            run._last_epoch = whole.values(self.members)
        run.epoch = run.epoch + 1
        run.batch = 0
        run.meters = whole.meters
        self.tally = Tally()
        run._state = state.replace(epoch=run.epoch, counters=state.counters | {CURSOR: counter()})
