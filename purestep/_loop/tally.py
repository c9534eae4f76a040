"""Exact summaries of many steps' metrics, with one trip to the device for all of them."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.meters import Mean, Meter, is_additive
from purestep._values.scalars import widen
from purestep.metrics import ExactAUC
from purestep.parallel._hosts import ALONE, Hosts

_EXAMPLES, _TOTAL_TIME, _RATE = "_examples", "total_time", "samples_per_second"
_LOOPS_OWN = ("epoch", "step", "data_time", "step_time", "peak_memory", _TOTAL_TIME, _RATE)


class Role(enum.StrEnum):
    """The metrics that mean something to the loop. A named phase's have its name as a prefix."""

    LOSS = "loss"
    GRAD_NORM = "grad_norm"
    LR = "lr"
    LOSS_SCALE = "loss_scale"
    CURVATURE_FAILURES = "curvature_failures"
    SKIPPED = "skipped"
    NONFINITE = "nonfinite"
    UPDATED = "updated"


_FAULTS = (Role.SKIPPED, Role.NONFINITE)  # a fault of one rank is a fault of all
_COUNTED = (*_FAULTS, Role.UPDATED)
_LATEST = (Role.LOSS_SCALE, Role.CURVATURE_FAILURES)


class Sum(Meter):
    total: Tensor

    def compute(self) -> Tensor:
        return self.total


class Last(Meter):
    value: Tensor

    def compute(self) -> Tensor:
        return self.value

    def merge(self, other: Self) -> Self:
        return other


def _on_host(values: Sequence[Any]) -> Tensor:
    """Values side by side, in 64 bits."""
    if not all(map(isinstance, values, itertools.repeat(Tensor))):
        values = [torch.as_tensor(value, dtype=torch.float64, device="cpu") for value in values]
    if values[0].is_cpu and not values[0].ndim:  # far quicker than stacking scalars
        return widen(torch.from_numpy(np.array(list(map(Tensor.item, values)))))
    return widen(torch.stack(list(values)).detach().cpu())


def _means(totals: Tensor, weights: Tensor) -> Mean:
    """A `Mean` with a first axis of steps, which its constructor would refuse."""
    means = object.__new__(Mean)
    vars(means).update(total=totals, weight=weights)
    return means


def _by_step(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


class PhaseSteps(NamedTuple):
    """The steps of a block at which one phase reported a loss, and whether each was not finite."""

    steps: list[int]
    loss: Any
    bad: Tensor


@dataclasses.dataclass
class Stacked:
    """An additive meter whose first axis is the step."""

    meter: Meter

    def without_bad(self, phase: PhaseSteps) -> Stacked:
        def zeroed(leaf: Tensor) -> Tensor:
            return leaf.masked_fill(_by_step(phase.bad, leaf), 0)

        return Stacked(tree.map_tensors(zeroed, self.meter)) if phase.bad.any() else self


class Listed(list[Meter]):
    """A meter for each step, of a kind with its own ``merge``."""

    def without_bad(self, phase: PhaseSteps) -> Listed:
        # For these, zeros need not mean no examples, so empty steps are left out too.
        void = phase.bad | (phase.loss.weight == 0) if isinstance(phase.loss, Mean) else phase.bad
        return Listed(meter for meter, flag in zip(self, void, strict=True) if not flag.all())


Column = Stacked | list[Meter]
"""One metric over some steps, as a `Tally` takes it."""


class Block:
    """The metrics of some steps, on the host. Under ``vmap``, each has an axis of members.

    With ``keep_bad``, which is for evaluation, steps that were not finite stay in the columns.

    Attributes:
        columns: A `Column` for each name.
        phases: The steps of each phase, under the prefix of its metrics.
        examples: Of all steps and ranks.
    """

    def __init__(
        self,
        steps: Sequence[tuple[Mapping[str, Any], int]],
        members: int | None,
        hosts: Hosts = ALONE,
        keep_bad: bool = False,
    ) -> None:
        reported: dict[str, list[Any]] = {}
        self._steps: dict[str, list[int]] = {}
        for position, (metrics, _) in enumerate(steps):
            for name, value in metrics.items():
                reported.setdefault(name, []).append(value)
                self._steps.setdefault(name, []).append(position)
        self._examples = torch.tensor([examples for _, examples in steps], device="cpu")
        self._host = {name: _fetch(name, values, members) for name, values in reported.items()}
        if hosts.size > 1:
            self._join(hosts.gather((self._host, self._examples)))
        self.examples = int(self._examples.sum())
        named = [name.removesuffix(Role.LOSS) for name in reported if _last(name) == Role.LOSS]
        # Beside a plain "loss", "x/loss" is a metric like any other.
        self.phases = {prefix: self._phase(prefix) for prefix in ([""] if "" in named else named)}
        # A metric may not take the place of one of the loop's own numbers.
        taken = () if keep_bad else _LOOPS_OWN
        self.columns: dict[str, Column] = {
            f"metric/{name}" if name in taken else name: self._column(name, keep_bad)
            for name in reported
        }

    def _join(self, ranks: list[tuple[dict[str, Any], Tensor]]) -> None:
        """Make the metrics those of all ranks, where the step has not already."""
        examples = torch.stack([own for _, own in ranks])
        self._examples = examples.sum(0)
        # A step that accumulates says when it updates, and leaves its meters to each rank.
        is_local = Role.UPDATED in map(_last, self._host)
        for name, own in self._host.items():
            each = [host[name] for host, _ in ranks]
            if isinstance(own, Listed):
                busy = examples[:, self._steps[name]].T.tolist()
                for at, meters in enumerate(zip(*each, strict=True)):
                    own[at] = _merged(list(itertools.compress(meters, busy[at])) or [own[at]])
            elif _last(name) in _FAULTS:
                self._host[name] = torch.stack(each).amax(0)
            elif isinstance(own, Meter) and is_local:
                self._host[name] = _merged(each)

    def beside(self, prefix: str, role: Role, steps: list[int]) -> Tensor | None:
        """A phase's plain metric, if it was reported at just these steps."""
        found = self._host.get(prefix + role)
        return found if isinstance(found, Tensor) and self._steps[prefix + role] == steps else None

    def _phase(self, prefix: str) -> PhaseSteps:
        steps, loss = self._steps[prefix + Role.LOSS], self._host[prefix + Role.LOSS]
        if (flags := self.beside(prefix, Role.NONFINITE, steps)) is not None:
            return PhaseSteps(steps, loss, flags.bool())
        if isinstance(loss, Mean):
            return PhaseSteps(steps, loss, ~loss.total.isfinite() & (loss.weight != 0))
        return PhaseSteps(steps, loss, ~loss.isfinite())

    def _column(self, name: str, keep_bad: bool) -> Column:
        values, steps, last = self._host[name], self._steps[name], _last(name)
        prefix = next(filter(name.startswith, self.phases), name.removesuffix(last))
        if isinstance(values, Tensor):
            if last in _COUNTED:
                return Stacked(Sum(values))
            if last in _LATEST or Role.LR in name.split("/")[:2]:  # a group's is "lr/<group>"
                return [Last(values[-1])]
            if last == Role.GRAD_NORM:  # of updates only
                weights = self._applied(prefix, steps, values)
            else:
                weights = _by_step(self._examples[steps], values).expand_as(values)
            values = _means(torch.where(weights == 0, 0, values * weights), weights)
        column = Stacked(values) if isinstance(values, Meter) else values
        phase = None if keep_bad else self.phases.get(prefix)
        return column.without_bad(phase) if phase and phase.steps == steps else column

    def _applied(self, prefix: str, steps: list[int], norms: Tensor) -> Tensor:
        applied = norms.isfinite()
        for role, wanted in ((Role.SKIPPED, 0), (Role.UPDATED, 1)):
            if (flags := self.beside(prefix, role, steps)) is not None:
                applied = applied & (flags == wanted)
        return applied.long()


def _last(name: str) -> str:
    return name.rpartition("/")[2]


def _fetch(name: str, values: list[Any], members: int | None) -> Any:
    """A metric's steps on the host: as one tensor, as one additive meter, or `Listed`."""
    first = values[0]
    if isinstance(first, Meter):
        if not is_additive(first):
            return Listed(tree.map_tensors(lambda leaf: leaf.detach().cpu(), values))
        if type(first) is Mean:  # by far the most common, so without the tree's overhead
            totals, weights = [mean.total for mean in values], [mean.weight for mean in values]
            return _means(_on_host(totals), _on_host(weights))
        return tree.map_tensors(lambda *column: _on_host(column), *values)
    if not isinstance(first, Tensor | int | float):
        kind = type(first).__name__
        raise TypeError(f"The metric {name!r} is a {kind}, not a tensor, number or meter.")
    axes = 0 if members is None else 1
    if isinstance(first, Tensor) and first.ndim > axes:
        values = [value.float().flatten(axes).mean(-1) for value in values]
    return _on_host(values)


def _merged(meters: list[Meter]) -> Meter:
    # In pairs, so that meters that keep their examples are copied log(n) times, not n.
    if len(meters) == 1:
        return meters[0]
    if type(meters[0]) is ExactAUC:
        return tree.map_tensors(lambda *parts: torch.cat(parts, -1), *meters)
    half = len(meters) // 2
    return _merged(meters[:half]).merge(_merged(meters[half:]))


def _size(meter: Meter) -> int:
    return sum(map(Tensor.numel, tree.tensors(meter)))


def _running_total(steps: Tensor, before: Tensor | None = None) -> Tensor:
    # In order, so that the bits do not depend on where blocks begin. NumPy's calls cost less.
    terms = steps.numpy() if before is None else np.concatenate([[before.numpy()], steps.numpy()])
    with np.errstate(all="ignore"):  # a NaN shows in the total
        return torch.from_numpy(np.array(terms.cumsum(0)[-1]))


class Tally:
    """Meters by name, over the blocks added so far."""

    def __init__(self, meters: Mapping[str, Meter] | None = None) -> None:
        self._meters = {name: [meter] for name, meter in (meters or {}).items()}
        self._room: dict[str, int] = {}

    @property
    def meters(self) -> dict[str, Meter]:
        self._meters = {name: [_merged(parts)] for name, parts in self._meters.items()}
        return {name: parts[0] for name, parts in self._meters.items()}

    def add(self, columns: Mapping[str, Column]) -> None:
        for name, column in columns.items():
            if isinstance(column, Stacked):
                before = [_merged(self._meters[name])] if name in self._meters else []
                self._meters[name] = [tree.map_tensors(_running_total, column.meter, *before)]
            elif column:
                parts = self._meters.setdefault(name, [])
                parts.append(_merged(column))
                # A meter that keeps its examples is copied only when they have doubled.
                self._room[name] = self._room.get(name, 0) - _size(parts[-1])
                if self._room[name] <= 0:
                    parts[:] = [_merged(parts)]
                    self._room[name] = _size(parts[0])

    def values(self, members: int | None = None) -> dict[str, float]:
        """Each meter as a number. Of a population: the mean, and ``"<name>/<i>"`` for each."""
        values: dict[str, float] = {}
        for name, meter in self.meters.items():
            if members is None or any(leaf.ndim == 0 for leaf in tree.tensors(meter)):
                values[name] = float(meter)
                continue
            each = [float(tree.map_tensors(operator.itemgetter(i), meter)) for i in range(members)]
            values[name] = float(torch.tensor(each, dtype=torch.float64).nanmean())
            values |= {f"{name}/{i}": value for i, value in enumerate(each)}
        examples, seconds = values.pop(_EXAMPLES, None), values.get(_TOTAL_TIME)
        if examples is not None and seconds:
            values[_RATE] = examples / seconds
        return values
