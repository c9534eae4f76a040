"""Objectives, each with its own parameters and optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from purestep._step.loss import LossFn
from purestep._step.makers import GradientMaker, require_maker
from purestep._values import globs
from purestep._values.context import Window
from purestep.optim import Transform
from purestep.optim._transform import require_transform


@dataclasses.dataclass(frozen=True)
class Phase:
    """One of several objectives, such as a GAN's critic.

    Phases run in order, each with its own forward pass, so a later one sees an earlier one's
    update. A phase trains the parameters that its ``params`` globs match. Outside its ``window``
    it runs nothing and reports nothing, and its schedules stand still. ``grads`` overrides the
    step's gradient maker.

    >>> def critic_loss(model, batch): ...
    >>> critic = ps.Phase(
    ...     critic_loss, optim.adam(), params="critic.*", window=ps.Window(start_step=1000)
    ... )
    """

    loss_fn: LossFn
    optimizer: Transform
    params: globs.Globs = "*"
    window: Window | None = None
    grads: GradientMaker | None = None

    def __post_init__(self) -> None:
        require_transform(self.optimizer, "optimizer")
        globs.as_globs(self.params)
        require_maker(self.grads)
        if not isinstance(self.window, Window | None):
            raise TypeError(f"window must be a ps.Window, but is {self.window!r}.")


def require_name(name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"A phase's name must be a string without '/', but is {name!r}.")


def checked_phases(phases: object) -> dict[str | None, Phase]:
    if not isinstance(phases, Mapping) or not phases:
        raise TypeError("phases must be a dict with at least one entry: {name: ps.Phase(...)}.")
    for name, phase in phases.items():
        require_name(name)
        if not isinstance(phase, Phase):
            raise TypeError(f"phases[{name!r}] must be a ps.Phase(loss_fn, optimizer, ...).")
    return dict(phases)


def prefixed(name: str | None, metrics: dict[str, object]) -> dict[str, object]:
    if name is None:
        return metrics
    return {f"{name}/{key}": value for key, value in metrics.items()}
