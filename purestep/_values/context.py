"""Where in a run a loss or an optimizer is being called."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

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
