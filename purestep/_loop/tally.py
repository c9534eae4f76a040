"""Exact summaries of many steps' metrics, with one trip to the device for all of them."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from purestep._hosts import ALONE, Hosts
from purestep._values import tree
from purestep._values.meters import Mean, Meter, elements, is_additive, results
from purestep._values.scalars import widen
from purestep.metrics import ExactAUC, Total
from purestep.parallel._metric_names import other_names

_EXAMPLES = "_examples"
_TOTAL_TIME = "total_time"
_RATE = "samples_per_second"
_LOOPS_OWN: tuple[str, ...] = (
    "epoch",
    "step",
    "data_time",
    "step_time",
    "peak_memory",
    _TOTAL_TIME,
    _RATE,
)
_LOOPS_OWN += ("flops_per_second", "mfu")


class Role(enum.StrEnum):
    """The metrics that mean something to the loop. A named phase's have its name as a prefix."""

    LOSS = "loss"
    GRAD_NORM = "grad_norm"
    LR = "lr"
    HYPERPARAMS = "hyperparams"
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
    """The steps of a block at which one phase reported a loss.

    Attributes:
        bad: Whether each was not finite, or lost an update to an earlier batch that was not.
        lost: Whether its own batch was not finite, which keeps it out of the meters.
    """

    steps: list[int]
    loss: Any
    bad: Tensor
    lost: Tensor

    def only(self, steps: list[int]) -> PhaseSteps | None:
        """For a metric that some steps left out. None if it has steps that are not the phase's."""
        if not set(steps) <= set(self.steps):
            return None
        rows = operator.itemgetter(list(map(self.steps.index, steps)))
        return PhaseSteps(steps, *tree.map_tensors(rows, (self.loss, self.bad, self.lost)))


@dataclasses.dataclass
class Stacked:
    """An additive meter whose first axis is the step."""

    meter: Meter

    def without_bad(self, phase: PhaseSteps) -> Stacked:
        def zeroed(leaf: Tensor) -> Tensor:
            return leaf.masked_fill(_by_step(phase.lost, leaf), 0)

        if not phase.lost.any():
            return self
        return Stacked(tree.map_tensors(zeroed, self.meter))


class Listed(list[Meter]):
    """A meter for each step, of a kind with its own ``merge``."""

    def without_bad(self, phase: PhaseSteps) -> Listed:
        # For these, zeros need not mean no examples, so empty steps are left out too.
        if isinstance(phase.loss, Mean):
            void = phase.lost | (phase.loss.weight == 0)
        else:
            void = phase.lost
        return Listed(meter for meter, flag in zip(self, void, strict=True) if not flag.all())


Column = Stacked | list[Meter]
"""One metric over some steps, as a `Tally` takes it."""


class _Share(NamedTuple):
    """One rank's part of a `Block`."""

    metrics: dict[str, Any]
    steps: dict[str, list[int]]
    examples: Tensor
    lost: dict[str, Tensor | None]

    def meters(self, name: str) -> Iterator[tuple[int, Meter]]:
        """A metric at each step at which this rank had examples and reported it."""
        values: Any = self.metrics.get(name)
        for at, step in enumerate(self.steps.get(name, ())):
            count = int(self.examples[step])
            if count:
                is_stacked = isinstance(values, Meter)
                if is_stacked:
                    one = tree.map_tensors(operator.itemgetter(at), values)
                else:
                    one = values[at]
                yield step, one if isinstance(one, Meter) else Mean(one * count, count)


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
        named = [name.removesuffix(Role.LOSS) for name in reported if _last(name) == Role.LOSS]
        # Beside a plain "loss", "x/loss" is a metric like any other.
        self._lost = {
            prefix: self._own_losses(prefix) for prefix in ([""] if "" in named else named)
        }
        if hosts.size > 1:
            own = _Share(self._host, self._steps, self._examples, self._lost)
            self._join(hosts.gather(own)[:: hosts.partners])
        self.examples = int(self._examples.sum())
        self.phases = {prefix: self._phase(prefix) for prefix in self._lost}
        # A metric may not take the place of one of the loop's own numbers.
        taken = () if keep_bad else _LOOPS_OWN
        self.columns: dict[str, Column] = {
            f"metric/{name}" if name in taken else name: self._column(name, keep_bad)
            for name in self._host
        }

    def _own_losses(self, prefix: str) -> Tensor | None:
        """Of a step that accumulates: where this rank's own batch was not finite."""
        steps = self._steps[prefix + Role.LOSS]
        loss = self._host[prefix + Role.LOSS]
        flags = self.beside(prefix, Role.NONFINITE, steps)
        if flags is None or prefix + Role.UPDATED not in self._host or not isinstance(loss, Mean):
            return None
        # The call that ends a spoiled accumulation has the flag too, but its meters are not empty.
        is_idle = _by_step(self._examples[steps] == 0, flags)
        return flags.bool() & ((loss.weight == 0) | ~loss.total.isfinite()) & ~is_idle

    def _join(self, ranks: list[_Share]) -> None:
        """Make the metrics those of all ranks, where the step has not already."""
        self._examples = torch.stack([rank.examples for rank in ranks]).sum(0)
        self._lost = {
            prefix: own if own is None else torch.stack([r.lost[prefix] for r in ranks]).any(0)  # type: ignore[misc]
            for prefix, own in self._lost.items()
        }
        # A step that accumulates says when it updates, and leaves its meters to each rank.
        is_local = any(prefix + Role.UPDATED in self._host for prefix in self._lost or [""])
        metrics = dict(self._host)
        steps = dict(self._steps)
        for name in dict.fromkeys(name for rank in ranks for name in rank.metrics):
            each = [rank.metrics[name] for rank in ranks if name in rank.metrics]
            is_even = all(rank.steps.get(name) == ranks[0].steps.get(name) for rank in ranks)
            if not is_even and isinstance(each[0], Meter) and not is_local:
                raise other_names([name])
            if not is_even or isinstance(each[0], Listed):
                by_step: dict[int, list[Meter]] = {}
                for step, meter in itertools.chain(*(rank.meters(name) for rank in ranks)):
                    by_step.setdefault(step, []).append(meter)
                steps[name] = sorted(by_step)
                metrics[name] = Listed(_merged(by_step[step]) for step in steps[name])
            elif _last(name) in _FAULTS and isinstance(each[0], Tensor):
                metrics[name] = torch.stack(each).amax(0)
            elif isinstance(each[0], Meter) and is_local:
                metrics[name] = _merged(each)
        self._host = metrics
        self._steps = steps

    def beside(self, prefix: str, role: Role, steps: list[int]) -> Tensor | None:
        """A phase's plain metric, if it was reported at just these steps."""
        found = self._host.get(prefix + role)
        if isinstance(found, Tensor) and self._steps[prefix + role] == steps:
            return found
        return None

    def _phase(self, prefix: str) -> PhaseSteps:
        steps = self._steps[prefix + Role.LOSS]
        loss = self._host[prefix + Role.LOSS]
        flags = self.beside(prefix, Role.NONFINITE, steps)
        if flags is not None:
            bad = flags.bool()
        elif isinstance(loss, Mean):
            bad = ~loss.total.isfinite() & (loss.weight != 0)
        else:
            bad = ~loss.isfinite()
        lost = self._lost[prefix]
        return PhaseSteps(steps, loss, bad, bad if lost is None else lost)

    def _column(self, name: str, keep_bad: bool) -> Column:
        values = self._host[name]
        steps = self._steps[name]
        last = _last(name)
        prefix = next(filter(name.startswith, self.phases), name.removesuffix(last))
        if isinstance(values, Tensor):
            if last in _COUNTED:
                return Stacked(Sum(values))
            # A group's rate is "lr/<group>".
            if last in _LATEST or {Role.LR, Role.HYPERPARAMS} & set(name.split("/")[:2]):
                return [Last(values[-1])]
            if last == Role.GRAD_NORM:  # of updates only
                weights = self._applied(prefix, steps, values)
            else:
                weights = _by_step(self._examples[steps], values).expand_as(values)
            values = _means(torch.where(weights == 0, 0, values * weights), weights)
        column = Stacked(values) if isinstance(values, Meter) else values
        phase = None if keep_bad else self.phases.get(prefix)
        if phase and phase.steps != steps:
            phase = phase.only(steps)
        return column.without_bad(phase) if phase else column

    def _applied(self, prefix: str, steps: list[int], norms: Tensor) -> Tensor:
        applied = norms.isfinite()
        for role, wanted in ((Role.SKIPPED, 0), (Role.UPDATED, 1)):
            flags = self.beside(prefix, role, steps)
            if flags is not None:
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
            totals = [mean.total for mean in values]
            weights = [mean.weight for mean in values]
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
    if before is None:
        terms = steps.numpy()
    else:
        terms = np.concatenate([[before.numpy()], steps.numpy()])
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

    def results(self, members: int | None = None) -> dict[str, Any]:
        """Each meter's value. Of a population: the mean, and ``"<name>/<i>"`` for each member."""
        values: dict[str, Any] = {}
        for name, meter in self.meters.items():
            if members is None or any(leaf.ndim == 0 for leaf in tree.tensors(meter)):
                values |= results(name, meter)
            else:
                own = (tree.map_tensors(operator.itemgetter(i), meter) for i in range(members))
                values |= _of_members([results(name, one) for one in own])
        examples = values.pop(_EXAMPLES, None)
        seconds = values.get(_TOTAL_TIME)
        if examples is not None and seconds:
            values[_RATE] = examples / seconds
            for name, meter in self.meters.items():
                if type(meter) is Total and not name.startswith("val/"):  # that time is left out
                    values[f"{name}_per_second"] = values[name] / seconds
        return values

    def values(self, members: int | None = None) -> dict[str, float]:
        """`results` as numbers, for the history and the logs."""
        return elements(self.results(members))


def _of_members(members: list[dict[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name in dict.fromkeys(itertools.chain(*members)):
        each = {f"{name}/{i}": own[name] for i, own in enumerate(members) if name in own}
        tensors = [torch.as_tensor(v, dtype=torch.float64, device="cpu") for v in each.values()]
        # A member without examples is one NaN, and curves may differ in length.
        shaped = [tensor for tensor in tensors if tensor.ndim] or tensors
        if len({tensor.shape for tensor in shaped}) == 1:
            mean = torch.stack(shaped).nanmean(0)
            values[name] = mean if mean.ndim else float(mean)
        values |= each
    return values
