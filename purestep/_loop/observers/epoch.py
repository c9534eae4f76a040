"""What follows an epoch's last step."""

from __future__ import annotations

from purestep._loop.observers.metrics import Metrics
from purestep._loop.progress import Progress, StepFn
from purestep._loop.tally import Block
from purestep._values.state import TrainState, is_accumulating
from purestep.hooks import Hook


class Flush(Hook):
    """Applies the gradients that are still pending."""

    def __init__(self, progress: Progress, step: StepFn, metrics: Metrics) -> None:
        self._progress = progress
        self._step = step
        self._metrics = metrics

    def revise(self, state: TrainState) -> TrainState:
        self._metrics.read()
        if not is_accumulating(state):
            return state
        flush = getattr(self._step, "flush", None)
        if flush is None:
            raise TypeError(
                "Gradients are pending at the epoch's end, but this step has no flush() to apply "
                "them. If it wraps a step from make_step, set wrapper.flush = step.flush. To carry "
                "them into the next epoch, set wrapper.flush = lambda state: (state, {})."
            )
        # At once, as the step may have taken the old state's memory, and a later hook may raise.
        self._progress.current, metrics = self._progress.exchanging(flush)(self._progress.current)
        self._metrics.add(Block([(metrics, 0)], self._progress.members).columns)
        return self._progress.run.state
