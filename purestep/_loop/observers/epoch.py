"""What follows an epoch's last step."""

from __future__ import annotations

from purestep._loop.observers.metrics import Metrics
from purestep._loop.progress import Progress, StepFn
from purestep._loop.tally import Block
from purestep._values import checks
from purestep._values.state import TrainState, is_accumulating
from purestep.hooks import Hook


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
