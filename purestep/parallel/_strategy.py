"""What a step asks of the way in which it is spread over processes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from purestep._module.layout import ModuleLayout
from purestep._values.meters import Mean, Meter
from purestep._values.pending import Pending
from purestep._values.rows import Gradient
from purestep._values.state import TrainState
from purestep._values.tree import FrozenMap, Tree


class Share(NamedTuple):
    """What a process brings to an update; and, after `Strategy.reduce`, what all of them have.

    Attributes:
        pending: Sums before, and means after.
        has_statistics: Whether those of ``pending`` are more than zeros.
        buffers: The buffers, if the update is kept.
        meters: The latest batch's.
        buffers_if_skipped: None leaves them as they were before this call.
        uncounted: The examples that `Strategy.counted` has left out.
    """

    pending: Pending
    has_statistics: bool
    buffers: FrozenMap
    meters: dict[str, Meter]
    buffers_if_skipped: FrozenMap | None = None
    uncounted: Tensor | None = None


class Strategy:
    """A value for ``parallel=``. This class itself is one process, for which little is to do."""

    exchanges = False
    """Whether every update needs `reduce`, also one of a single batch."""

    def applied_to(self, layout: ModuleLayout, accumulates: bool) -> Strategy:
        """The strategy for one model. The stages call the other methods on the result."""
        return self

    def check(self, state: TrainState) -> None:
        if (state.ranks is not None) != self.exchanges:
            raise ValueError("Of this step and this state, only one was made with parallel=.")

    # Place

    def place(self, state: TrainState) -> TrainState:
        """This process's part of a first state, which has only the weights and the seed."""
        return state

    def place_optimizer(self, opt_state: Tree, params: Mapping[str, Tensor]) -> Tree:
        return opt_state

    def gather(self, params: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Placed parameters as the module takes them."""
        return params

    def scatter(self, grads: dict[str, Gradient]) -> dict[str, Gradient]:
        """The gradients of gathered parameters as those of the placed ones."""
        return grads

    # Differentiate

    def forward(self, state: TrainState) -> contextlib.AbstractContextManager[object]:
        """The context of a forward pass."""
        return contextlib.nullcontext()

    def weighed(
        self, state: TrainState, loss: Mean, scale: Tensor | None
    ) -> tuple[Mean, Tensor | None]:
        """The loss with the weight that it has here, and the factor on the backward pass."""
        if state.ranks is None:
            return loss, scale
        return Mean(loss.total, loss.weight * state.ranks.active), scale

    # Reduce

    def examples(self, state: TrainState, count: int) -> Tensor | int:
        """How many of a batch's examples are this process's own."""
        return count

    def counted(self, state: TrainState, count: int) -> Tensor:
        """``state.samples`` after a batch."""
        return state.samples + count

    def own_numbers(self, numbers: Tensor) -> Tensor:
        """For positions among all processes' examples, those among this one's own, or -1."""
        return numbers

    def reduce(self, share: Share) -> Share:
        return share._replace(pending=share.pending.averaged(share.has_statistics))

    # Agree

    def agree(self, norm: Tensor) -> Tensor:
        """The whole gradient's norm, from that of the part that `reduce` left here.

        Whether an update is kept follows from it, so it must be the same on every process.
        """
        return norm
