"""What follows an epoch's last step."""

from __future__ import annotations

from collections.abc import Iterable

from purestep import optim
from purestep._loop import waits
from purestep._loop.evaluate import EvalFn, tally_of
from purestep._loop.observers.metrics import Metrics
from purestep._loop.progress import Progress, StepFn
from purestep._loop.tally import Block, Tally
from purestep._values import checks, tree
from purestep._values.state import TrainState, is_accumulating
from purestep._values.tree import Tree
from purestep.hooks import Hook, Run
from purestep.optim._stateful_schedules import monitored_names


class Flush(Hook):
    """Applies the gradients that are still pending."""

    def __init__(self, progress: Progress, step: StepFn, metrics: Metrics) -> None:
        self._progress, self._step, self._metrics = progress, step, metrics
        self._warn_once = checks.WarnOnce()

    def revise(self, state: TrainState) -> TrainState:
        self._metrics.read()
        if not is_accumulating(state):
            return state
        if (flush := getattr(self._step, "flush", None)) is None:
            self._warn_once(
                "This step has no flush(), so gradients that are pending at an epoch's end carry "
                "over. If it wraps a step from make_step, set wrapper.flush = step.flush."
            )
            return state
        # At once, as the step may have taken the old state's memory, and a later hook may raise.
        self._progress.current, metrics = self._progress.exchanging(flush)(self._progress.current)
        self._metrics.add(Block([(metrics, 0)], self._progress.members).columns)
        return self._progress.run.state


class Validation(Hook):
    """Evaluates after every few epochs and at the run's end, and tells plateau schedules."""

    def __init__(
        self, progress: Progress, eval_step: EvalFn | None, data: Iterable[Tree] | None, every: int
    ) -> None:
        self._progress, self._eval_step, self._data = progress, eval_step, data
        self._every = progress.run._validate_every = every
        self._warn_once = checks.WarnOnce()

    @waits.interrupted_after(waits.DATA)
    def _validate(self, state: TrainState) -> None:
        if self._eval_step is not None and self._data is not None:
            meters = tally_of(self._eval_step, state, self._data, "val_data").meters
            self._progress.validation = Tally(
                {f"val/{name}": meter for name, meter in meters.items()}
            )

    def revise(self, state: TrainState) -> TrainState:
        if self._data is not None and (self._progress.run.epoch + 1) % self._every:
            return state
        self._validate(state)
        if not (monitored := monitored_names(state)):
            return state
        summary = self._progress.summary()
        for name in monitored:
            if name not in summary:
                self._warn_once(
                    f"A plateau schedule monitors {name!r}, which this epoch does not have, so it "
                    f"stands still. The history has {tree.listing(summary, 30)}."
                )
        return optim.report(state, summary)

    def on_end(self, run: Run) -> None:
        if self._progress.error is None and self._progress.tally.meters:
            if self._progress.is_finished():
                self._validate(run.state)
                run.log(self._progress.validation.values(self._progress.members))
            self._progress.unfinished = [self._progress.summary()]
