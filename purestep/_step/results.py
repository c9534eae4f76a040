"""What one stage hands to the next."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._step.gradient import Gradients
from purestep._step.makers import check_shapes
from purestep._values import carried
from purestep._values.meters import Mean
from purestep._values.pending import Pending
from purestep._values.placement import Placement
from purestep._values.rows import Gradient
from purestep._values.selection import (
    Flag,
    is_finite,
    known,
    negated,
    select,
    stays_finite,
    surely,
)
from purestep._values.state import TrainState
from purestep._values.tree import FrozenMap, Tree
from purestep.optim._scaling import full_norm

Metrics = dict[str, Any]


class Verdict(NamedTuple):
    """On a gradient. One of no examples is neither usable nor bad."""

    norm: Tensor
    is_usable: Flag
    is_bad: Flag

    def requiring(self, finite: Flag) -> Verdict:
        """The verdict, now that something else must be finite too."""
        if surely(finite):
            return self
        spoiled = self.is_usable & negated(finite)
        return Verdict(self.norm, self.is_usable ^ spoiled, self.is_bad | spoiled)


class Weights(NamedTuple):
    params: FrozenMap
    buffers: FrozenMap

    @staticmethod
    def of(owner: TrainState | Gradients) -> Weights:
        return Weights(owner.params, owner.buffers)


@dataclasses.dataclass(frozen=True, eq=False)
class Found(Gradients):
    """`Gradients`, with the weights that they were taken at."""

    _taken_at: Weights | None = None


class Writes(NamedTuple):
    """The weights around a forward pass, which may write to them, as BatchNorm does."""

    before: Weights
    after: Weights

    def onto(self, state: TrainState) -> Weights:
        """The state's weights with these writes, also if the pass was of another state."""
        params, buffers = map(_rebased, Weights.of(state), *self)
        if self.after.buffers is not self.before.buffers:
            buffers = carried.with_attributes(buffers, carried.attributes_of(self.after.buffers))
        return Weights(params, buffers)

    def if_skipped(self) -> Writes:
        """What stays of these writes if their batch does not count.

        A device cannot take back a flag that the host has set. So the writes that such a flag may
        stand for, such as a layer's first values, stay too if they are finite.
        """
        old, new = (carried.attributes_of(weights.buffers) for weights in self)
        if old is new:
            return Writes(self.before, self.before)
        is_kept = carried.may_differ_on_host(old, new) and stays_finite(self.after, self.before)
        return Writes(self.before, select(is_kept, self.after, self.before))


def _rebased(now: FrozenMap, before: FrozenMap, after: FrozenMap) -> FrozenMap:
    """The weights as they are ``now``, with each element that a pass has changed."""
    # The usual cases, in which nothing needs comparing.
    if now is before:
        return after
    if after is before:
        return now
    return now | {n: torch.where(new == before[n], now[n], new) for n, new in after.items()}


class Total(NamedTuple):
    """The mean gradient behind an update, with all that waits on the update's fate.

    Attributes:
        mean: The gradient, unscaled, by name.
        loss: The mean loss of the same examples.
        verdict: On ``mean`` as it is now.
        as_found: The verdict before anything changed it, which the loss scale follows.
        meters: The latest batch's.
        statistics: For the gradient maker, whose next state is ``grads_state``.
        unsure: Whether some parameters were used, where only the device knows.
        buffers_if_skipped: With ``uncounted``, from the strategy's `Share`.
    """

    mean: dict[str, Gradient]
    loss: Mean
    verdict: Verdict
    as_found: Verdict
    writes: Writes
    meters: Metrics
    placement: Placement | None
    statistics: Tree = None
    grads_state: Tree = None
    is_preconditioned: bool = False
    unsure: Mapping[str, Tensor] = FrozenMap()
    buffers_if_skipped: FrozenMap | None = None
    uncounted: Tensor | None = None

    @property
    def grads(self) -> Mapping[str, Gradient]:
        """Read-only, as the norm and the verdict must follow a change: use `with_grads`."""
        return types.MappingProxyType(self.mean)

    @property
    def norm(self) -> Tensor:
        """The norm of ``grads``."""
        return self.verdict.norm

    def with_grads(self, grads: Mapping[str, Gradient]) -> Total:
        """The same total with another gradient. If that is not finite, the update is skipped."""
        mean = dict(grads)
        check_shapes("with_grads", mean, self.mean)
        norm = full_norm(mean, self.placement)
        verdict = self.verdict._replace(norm=norm).requiring(is_finite(known(norm)))
        return self._replace(mean=mean, verdict=verdict)

    def requiring(self, finite: Flag) -> Total:
        return self._replace(verdict=self.verdict.requiring(finite))


class Proposal(NamedTuple):
    """The ``state`` as it would be after an update, and the total that led to it."""

    state: TrainState
    total: Total

    def replace(self, **changes: Any) -> Proposal:
        """As `TrainState.replace`. If that makes a value not finite, the update is skipped."""
        state = self.state.replace(**changes)
        return Proposal(state, self.total.requiring(stays_finite(state, self.state)))


class Sums(NamedTuple):
    """The batches since the last update.

    Attributes:
        is_due: Whether to update now. The host decides, so it is a plain bool.
        writes: Of the newest batch, if it counts.
        latest: The newest batch alone; None in a flush.
        pending: All of them; None where ``latest`` is all that there is.
        has_statistics: Whether any of them gave the gradient maker statistics.
        weight: That of all of them if each is finite, so that it does not wait for a gradient.
    """

    is_due: bool
    writes: Writes
    latest: Total | None
    pending: Pending | None = None
    has_statistics: bool = False
    weight: Tensor | None = None


class Outcome(NamedTuple):
    """What became of one plan's part of a call.

    Attributes:
        applied: Whether the update was kept; None if there was none to try.
        uncounted: Examples that ``state.samples`` does not have yet.
    """

    metrics: Metrics
    applied: Flag | None = None
    uncounted: Tensor | None = None
