"""What one stage hands to the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from purestep._values.meters import Mean
from purestep._values.pending import Pending
from purestep._values.rows import Gradient
from purestep._values.selection import Flag, is_finite, known, negated, surely
from purestep._values.tree import FrozenMap, Tree
from purestep.optim import global_norm
from purestep.parallel._strategy import Strategy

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


class Total(NamedTuple):
    """The mean gradient behind an update, with all that waits on the update's fate.

    Attributes:
        grads: Unscaled, by name. Change them with `with_grads`.
        loss: The mean loss of the same examples.
        verdict: On ``grads`` as they are now.
        as_found: The verdict before anything changed them, which the loss scale follows.
        params: After the forward pass, as are ``buffers``.
        meters: The latest batch's.
        statistics: For the gradient maker, whose next state is ``grads_state``.
        unsure: Whether some parameters were used, where only the device knows.
        buffers_if_skipped: With ``uncounted``, from the strategy's `Share`.
    """

    grads: dict[str, Gradient]
    loss: Mean
    verdict: Verdict
    as_found: Verdict
    params: FrozenMap
    buffers: FrozenMap
    meters: Metrics
    parallel: Strategy
    statistics: Tree = None
    grads_state: Tree = None
    unsure: Mapping[str, Tensor] = FrozenMap()
    buffers_if_skipped: FrozenMap | None = None
    uncounted: Tensor | None = None

    @property
    def norm(self) -> Tensor:
        """The norm of ``grads``."""
        return self.verdict.norm

    def with_grads(self, grads: Mapping[str, Gradient]) -> Total:
        """The same total with another gradient. If that is not finite, the update is skipped."""
        norm = self.parallel.agree(global_norm(grads))
        verdict = self.verdict._replace(norm=norm).requiring(is_finite(known(norm)))
        return self._replace(grads=dict(grads), verdict=verdict)


class Sums(NamedTuple):
    """The batches since the last update.

    Attributes:
        is_due: Whether to update now. The host decides, so it is a plain bool.
        params: After the forward passes that count, as are ``buffers``.
        latest: The newest batch alone; None in a flush.
        pending: All of them; None where ``latest`` is all that there is.
        has_statistics: Whether any of them gave the gradient maker statistics.
    """

    is_due: bool
    params: FrozenMap
    buffers: FrozenMap
    latest: Total | None
    pending: Pending | None = None
    has_statistics: bool = False


class Outcome(NamedTuple):
    """What became of one plan's part of a call.

    Attributes:
        applied: Whether the update was kept; None if there was none to try.
        uncounted: Examples that ``state.samples`` does not have yet.
    """

    metrics: Metrics
    applied: Flag | None = None
    uncounted: Tensor | None = None
