"""Where in a run a loss or an optimizer is being called."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from purestep._values import checks
from purestep._values.meters import Meter
from purestep._values.tree import Tree


class _Loss:
    """A field that may be given a meter, and works out its value when read. Few optimizers do."""

    def __get__(self, context: Context | None, owner: type) -> Any:
        loss = context and vars(context)["loss"]
        if not isinstance(loss, Meter):
            return loss
        return loss.compute()

    def __set__(self, context: Context, loss: Tensor | Meter | None) -> None:
        vars(context)["loss"] = loss


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """The third argument of a loss that declares one, and the fourth of an optimizer's update.

    ``step`` and ``epoch`` are scalar tensors on the host. Compute with them, or branch on a
    comparison: a compiled step keeps one graph for each outcome.

    Attributes:
        step: Calls of the step before this one.
        epoch: Epochs finished.
        phase: The phase's name; None without named phases.
        training: False in evaluation.
        loss: For an optimizer, the loss behind this update.
        updates: With a gradient maker or SOAP, the phase's updating calls so far, on the host.

    >>> def loss_fn(model, batch, context):
    ...     penalty = 0.1 if context.step >= 1000 else 0.0
    ...     return model(batch).square().mean() + penalty * model.weight.abs().sum()
    """

    step: Tensor
    epoch: Tensor
    phase: str | None = None
    training: bool = True
    loss: Tensor | None = _Loss()  # type: ignore[assignment]
    updates: Tensor | None = None
    _seed: Tensor | None = dataclasses.field(default=None, repr=False)
    # For a gradient that may be zeros in place of none, whether its parameter was used.
    _used: dict[str, Tensor] | None = dataclasses.field(default=None, repr=False)
    # A gradient and its norm, so that clipping need not measure it again.
    _measured: tuple[Tree, Tensor] | None = dataclasses.field(default=None, repr=False)

    @property
    def _weight(self) -> Tensor:
        """For an optimizer or a gradient maker, the weight of all batches behind this update."""
        return vars(self)["loss"].weight


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """The calls whose step and epoch both lie in their [start, end), and (step + 1) % every == 0.

    >>> window = ps.Window(start_step=2, end_step=5, every=2)
    >>> [t for t in range(8) if window.contains(ps.Context(torch.tensor(t), torch.tensor(0)))]
    [3]
    """

    start_step: int | None = None
    end_step: int | None = None
    start_epoch: int | None = None
    end_epoch: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        checks.whole_number("every", self.every)
        for unit in ("step", "epoch"):
            start = getattr(self, f"start_{unit}")
            end = getattr(self, f"end_{unit}")
            start = checks.whole_number(f"start_{unit}", start or 0, least=0)
            if end is not None:
                checks.whole_number(f"end_{unit}", end, least=start)

    def contains(self, context: Context) -> Tensor:
        """Whether a call is in the window, as a tensor on the host."""
        tests = []
        if self.every > 1:
            tests.append(context.step % self.every == self.every - 1)
        for count, start, end in (
            (context.step, self.start_step, self.end_step),
            (context.epoch, self.start_epoch, self.end_epoch),
        ):
            if start:
                tests.append(count >= start)
            if end is not None:
                tests.append(count < end)
        if tests:
            return functools.reduce(operator.and_, tests)
        return torch.tensor(True, device="cpu")


def has_closed(window: Window, context: Context) -> bool:
    """Whether no later call is in the window either."""
    ends = (context.step, window.end_step), (context.epoch, window.end_epoch)
    return any(end is not None and count >= end for count, end in ends)
