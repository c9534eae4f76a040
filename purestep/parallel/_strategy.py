"""What a step asks of the way in which it is spread over processes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from purestep._module.layout import ModuleLayout
from purestep._values.meters import Mean, Meter
from purestep._values.pending import Pending
from purestep._values.placement import Placement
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
        weight: That of this process's batches if all are finite, known before their gradients.
        buffers_if_skipped: None leaves them as they were before this call.
        uncounted: The examples that `Strategy.counted` has left out.
    """

    pending: Pending
    has_statistics: bool
    buffers: FrozenMap
    meters: dict[str, Meter]
    weight: Tensor
    buffers_if_skipped: FrozenMap | None = None
    uncounted: Tensor | None = None


class Strategy:
    """A value for ``parallel=``. This class itself is one process, for which little is to do."""

    has_collectives = False
    """Whether every update needs `reduce`, also one of a single batch."""
    fills_meta = False
    """Whether a model on the meta device gets weights even if `init` is given none."""
    placement: Placement | None = None
    """Which shards of the parameters a state holds, if not the full tensors."""

    def applied_to(self, layout: ModuleLayout, accumulates: bool) -> Strategy:
        """The strategy for one model. The stages call the other methods on the result."""
        return self

    def check(self, state: TrainState) -> None:
        """Refuses a state that was made for another strategy."""
        if (state.ranks is not None) != self.has_collectives:
            raise ValueError("Of this step and this state, only one was made with parallel=.")
        if state.ranks is not None and state.ranks.placement != self.placement:
            raise ValueError(
                "This step and this state were made for other meshes. Use this step's init(), and "
                "ps.save and ps.load to carry a state over."
            )

    def check_batch(self, batch: Tree) -> None:
        """Before a forward pass."""

    def check_loss(self, loss: Tensor, params: Mapping[str, Tensor]) -> None:
        """After it."""

    # Place

    def home(self) -> torch.device | None:
        """Where a model on the meta device gets its weights, if the strategy has a say."""
        return None

    def place(self, state: TrainState) -> TrainState:
        """This process's part of a first state, which has only the weights and the seed."""
        return state

    def place_optimizer(self, opt_state: Tree, params: Mapping[str, Tensor]) -> Tree:
        """This process's part of the optimizer's first state."""
        return opt_state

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

    def scatter(
        self, grads: dict[str, Gradient], weight: Tensor, trained: Mapping[str, Tensor]
    ) -> tuple[dict[str, Gradient], Tensor]:
        """A batch's gradient in the form of the ``trained`` parameters, with its weight."""
        return grads, weight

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
        """All processes' shares as one, with means in place of sums."""
        return share._replace(pending=share.pending.averaged(share.has_statistics))
