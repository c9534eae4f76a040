"""Noticing steps that are not finite, and giving up after a run of them."""

from __future__ import annotations

from typing import Any

from purestep._loop.block import Block, Report
from purestep._values import checks


class Divergence:
    """Counts each phase's non-finite steps since its last update."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._streaks: dict[str, int] = {}
        self._warned = False
        self.last_step_was_bad = False

    def check(self, block: Block, first_step: int, steps: int) -> None:
        """Look at a block of ``steps`` steps. Raises FloatingPointError at the limit."""
        self.last_step_was_bad = False
        problem = None
        for prefix, phase in block.phases.items():
            if not (self._streaks.get(prefix) or phase.bad.any()):
                continue
            positions = phase.steps
            bad = phase.bad.reshape(len(phase.steps), -1)
            scale = _highest(block, prefix, Report.LOSS_SCALE, default=0.0)
            updated = _highest(block, prefix, Report.UPDATED, default=1)
            for at, position in enumerate(positions):
                # An overflow is the loss scale's business until the scale has come down to 1.
                counts = bool(bad[at].any()) and scale[at] <= 1
                if counts and not self._warned:
                    self._warned = True
                    checks.warn(
                        f"The {prefix}loss or its gradient was not finite at step "
                        f"{first_step + position}. Such steps are skipped and counted, and "
                        "ps.debug.explain(step, state, batch) finds their cause."
                    )
                if counts and bad[at].all():  # one member of a population may diverge alone
                    self._streaks[prefix] = self._streaks.get(prefix, 0) + 1
                elif updated[at] and not bad[at].all():
                    self._streaks[prefix] = 0
                if self._streaks.get(prefix, 0) >= self._limit:
                    problem = problem or (prefix, first_step + position)
            self.last_step_was_bad |= positions[-1] == steps - 1 and bool(bad[-1].any())
        if problem:
            self._streaks.clear()  # a run that is started again gets a new allowance
            raise FloatingPointError(
                f"The {problem[0]}loss or its gradient was not finite {self._limit} times in a "
                f"row, up to step {problem[1]}. Lower the learning rate, or look for NaN in the "
                "data."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"divergence": dict(self._streaks)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._streaks = dict(saved["divergence"])


def _highest(block: Block, prefix: str, report: Report, default: float) -> list[float]:
    """At each of a phase's steps, a metric's highest value among the members."""
    steps = block.phases[prefix].steps
    values = block.beside(prefix, report, steps)
    if values is None:
        return [default] * len(steps)
    return values.reshape(len(steps), -1).amax(1).tolist()
