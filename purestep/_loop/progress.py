"""Where a run stands: its counters, and its history."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from purestep._hosts import hosts_of
from purestep._loop.tally import Column, Tally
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
    """Names one moment of one run."""

    seed: int
    step: int
    epoch: int


class Progress:
    """Keeps the `Run` that hooks see up to date. ``epochs`` and ``steps`` are the run's limits.

    Attributes:
        members: The size of a population; None for a single run.
    """

    def __init__(
        self, state: TrainState, run_dir: Path | None, epochs: float, steps: float
    ) -> None:
        self.run = Run(state, run_dir)
        self.device = state.device
        self.members = population_size(state)
        self.seed = first_seed(state)
        self.hosts = hosts_of(state)
        self.history = History(self.run, self.members)
        self._epochs = epochs
        self._steps = steps
        self._has_checked_step = False

    @property
    def current(self) -> TrainState:
        """The state as the step left it. ``run.state`` adds the place in the epoch, at a cost."""
        return self.run._state

    @current.setter
    def current(self, state: TrainState) -> None:
        self.run._state = state

    @property
    def place(self) -> Place:
        return Place(self.seed, self.run.step, self.run.epoch)

    def latest_state(self) -> TrainState | None:
        """After an error. None if the step that failed has taken the state's memory."""
        state = self.current
        if is_donated(state):
            return None
        # An interrupt may have come after a step, and before the run had counted it.
        batch = self.run.batch + int(state.step) - self.run.step
        return state.replace(counters=state.counters | {CURSOR: counter(batch)})

    def is_finished(self) -> bool:
        return self.run.epoch >= self._epochs or self.run.step >= self._steps

    def set_total_steps(self, epoch_length: int | None) -> None:
        run = self.run
        epochs_left = self._epochs - run.epoch
        if epoch_length is None:
            end = self._steps
        elif epochs_left <= 0:
            end = run.step
        else:
            end = min(self._steps, run.step - run.batch + epochs_left * epoch_length)
        run.total_steps = max(int(end), run.step) if math.isfinite(end) else None

    def count_step(self, result: tuple[TrainState, Mapping[str, Any]]) -> None:
        if not self._has_checked_step:
            self._check(result)
        run = self.run
        run._state, run.metrics = result
        run.step += 1
        run.batch += 1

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

    def note_last_batch(self, batch: Tree, fetch_time: float) -> None:
        """Moves what the step has observed from its metrics to ``run.last_batch``."""
        metrics = dict(self.run.metrics)
        if "last_batch" not in metrics:
            raise TypeError(
                "A hook needs the last batch, so with observe=True the step must report "
                "metrics['last_batch'] = {'sample': batch, 'output': found.output}."
            )
        seen = metrics.pop("last_batch")
        loss_by_phase = {
            name.removesuffix("/loss"): value
            for name, value in metrics.items()
            if name.endswith("/loss")
        }
        loss = metrics.get("loss", loss_by_phase)
        self.run.last_batch = LastBatch(batch, seen["sample"], seen["output"], loss, fetch_time)
        self.run.metrics = metrics

    def end_epoch(self, state: TrainState, has_validated: bool) -> None:
        run = self.run
        self.history.end_epoch(has_validated)
        run.epoch += 1
        run.batch = 0
        run._state = state.replace(epoch=run.epoch, counters=state.counters | {CURSOR: counter()})


class History:
    """Gathers meters into ``run.history``: an entry for each epoch, or for each validation.

    Attributes:
        validation: The meters of a validation that is not in the history yet.
        unfinished: At the run's end, the entry for the steps after the last one.
    """

    def __init__(self, run: Run, members: int | None) -> None:
        self._run = run
        self._members = members
        self._epoch = Tally()
        self._since_validation = Tally()  # in use if entries do not follow epochs
        self.validation = Tally()
        self.unfinished: list[dict[str, float]] = []

    @property
    def since_entry(self) -> Tally:
        """The meters of the steps that the history does not cover yet."""
        return self._epoch if self._run._follows_epochs else self._since_validation

    def add(self, columns: Mapping[str, Column]) -> None:
        self._epoch.add(columns)
        if not self._run._follows_epochs:
            self._since_validation.add(columns)

    def summary(self) -> dict[str, float]:
        """The next entry, so far."""
        run = self._run
        epoch = run.epoch if run.batch else run.epoch - 1  # that of the latest step
        place = {"epoch": float(epoch), "step": float(run.step)}
        training = self.since_entry.values(self._members)
        return place | training | self.validation.values(self._members)

    def add_entry(self) -> None:
        self._run.history.append(self.summary())
        self._run.meters = self.since_entry.meters | self.validation.meters
        self._since_validation = Tally()
        self.validation = Tally()

    def end_epoch(self, has_validated: bool) -> None:
        run = self._run
        of_epoch = Tally(self._epoch.meters | self.validation.meters)
        if run._follows_epochs or has_validated:
            self.add_entry()
        if run._follows_epochs:
            run._last_epoch = run.history[-1]
        else:
            run._last_epoch = of_epoch.values(self._members)
        run.meters = of_epoch.meters
        self._epoch = Tally()

    @contextlib.contextmanager
    def provisional(self) -> Iterator[None]:
        """An entry that is added within is seen by hooks, and then moves to ``unfinished``."""
        run = self._run
        lasting = run.history
        run.history = list(lasting)
        run._is_final = True
        try:
            yield
        finally:
            self.unfinished = run.history[len(lasting) :]
            run.history = lasting

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._run.history, "epoch": self._epoch.meters}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._run.history = saved["history"]
        self._epoch = Tally(saved["epoch"])
        if not self._run._follows_epochs:
            # In a run that followed epochs until now, the last entry is from the last epoch's end.
            meters = saved["validation"]["meters"] if "validation" in saved else saved["epoch"]
            self._since_validation = Tally(meters)
