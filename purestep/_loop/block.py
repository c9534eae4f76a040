"""The metrics of some steps, fetched from the device in one trip and turned into meters."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from purestep._hosts import ALONE, Hosts
from purestep._loop.tally import RATE, TOTAL_TIME, Column, Last, Stacked, Sum, merged
from purestep._values import tree
from purestep._values.meters import Mean, Meter, is_additive
from purestep._values.scalars import widen
from purestep.parallel._agreement import other_names

# The loop's own numbers. A metric with one of these names is logged as "metric/<name>".
_TAKEN = {"epoch", "step", "peak_memory", "flops_per_second", "mfu"}
_TAKEN |= {"data_time", "step_time", TOTAL_TIME, RATE}


class Report(enum.StrEnum):
    """What a step reports of its own update. A named phase's have its name as a prefix.

    Beside the loss they are plain tensors, which scripts compare and add. So their names are the
    contract, and a step that is written by hand may report them too.
    """

    LOSS = "loss"
    GRAD_NORM = "grad_norm"
    LR = "lr"
    HYPERPARAMS = "hyperparams"
    LOSS_SCALE = "loss_scale"
    CURVATURE_FAILURES = "curvature_failures"
    SKIPPED = "skipped"
    NONFINITE = "nonfinite"
    UPDATED = "updated"


# The meter of each report. Any other plain tensor is a mean over the examples.
_METERS: dict[str, type[Meter]] = {
    Report.SKIPPED: Sum,
    Report.NONFINITE: Sum,
    Report.UPDATED: Sum,
    Report.LOSS_SCALE: Last,
    Report.CURVATURE_FAILURES: Last,
    Report.LR: Last,
    Report.HYPERPARAMS: Last,
}
_FAULTS = (Report.SKIPPED, Report.NONFINITE)  # a fault of one rank is a fault of all


def _report_in(name: str) -> str:
    """A metric's name without its phase, and without the group in ``lr/<group>``."""
    parts = name.split("/")
    for report in (Report.LR, Report.HYPERPARAMS):
        if report in parts[:2]:
            return report
    return parts[-1]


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

    def without_lost(self, column: Column) -> Column:
        if isinstance(column, Stacked):
            if not self.lost.any():
                return column
            return Stacked(tree.map_tensors(self._zeroed, column.meter))

        # For a meter with its own merge, zeros need not mean no examples, so empty steps go too.
        is_void = self.lost
        if isinstance(self.loss, Mean):
            is_void = is_void | (self.loss.weight == 0)
        return [meter for meter, flag in zip(column, is_void, strict=True) if not flag.all()]

    def _zeroed(self, leaf: Tensor) -> Tensor:
        return leaf.masked_fill(_by_step(self.lost, leaf), 0)


class _Share(NamedTuple):
    """One rank's part of a `Block`."""

    metrics: dict[str, Any]
    steps: dict[str, list[int]]
    examples: Tensor
    lost: dict[str, Any]

    def meters(self, name: str) -> Iterator[tuple[int, Meter]]:
        """A metric at each step at which this rank had examples and reported it."""
        values: Any = self.metrics.get(name)
        for at, step in enumerate(self.steps.get(name, ())):
            count = int(self.examples[step])
            if not count:
                continue
            if isinstance(values, Meter):
                yield step, tree.map_tensors(operator.itemgetter(at), values)
            elif isinstance(values, list):
                yield step, values[at]
            else:
                yield step, Mean(values[at] * count, count)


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
        self._steps: dict[str, list[int]] = {}  # by metric, the steps that reported it
        for position, (metrics, _) in enumerate(steps):
            for name, value in metrics.items():
                reported.setdefault(name, []).append(value)
                self._steps.setdefault(name, []).append(position)
        self._examples = torch.tensor([examples for _, examples in steps], device="cpu")
        self._values = {name: _fetch(name, values, members) for name, values in reported.items()}
        self._lost = {prefix: self._lost_here(prefix) for prefix in _phase_prefixes(reported)}

        if hosts.size > 1:
            own = _Share(self._values, self._steps, self._examples, self._lost)
            self._join(hosts.gather(own)[:: hosts.tp_size])

        self.examples = int(self._examples.sum())
        self.phases = {prefix: self._phase(prefix) for prefix in self._lost}
        self.columns: dict[str, Column] = {}
        for name in self._values:
            key = f"metric/{name}" if name in _TAKEN and not keep_bad else name
            self.columns[key] = self._column(name, keep_bad)

    def beside(self, prefix: str, report: Report, steps: list[int]) -> Tensor | None:
        """A phase's plain metric, if it was reported at just these steps."""
        found = self._values.get(prefix + report)
        if isinstance(found, Tensor) and self._steps[prefix + report] == steps:
            return found
        return None

    def _accumulates(self, prefix: str) -> bool:
        return prefix + Report.UPDATED in self._values

    def _lost_here(self, prefix: str) -> Tensor | None:
        """Of a step that accumulates: where this rank's own batch was not finite."""
        steps = self._steps[prefix + Report.LOSS]
        loss = self._values[prefix + Report.LOSS]
        flags = self.beside(prefix, Report.NONFINITE, steps)
        if flags is None or not self._accumulates(prefix) or not isinstance(loss, Mean):
            return None
        # The call that ends a spoiled accumulation has the flag too, but its meters are not empty.
        is_empty = (loss.weight == 0) | ~loss.total.isfinite()
        is_idle = _by_step(self._examples[steps] == 0, flags)
        return flags.bool() & is_empty & ~is_idle

    def _join(self, ranks: list[_Share]) -> None:
        """Makes the metrics those of all ranks, where the step has not already."""
        self._examples = torch.stack([rank.examples for rank in ranks]).sum(0)
        self._lost = dict(self._lost)  # this rank's share holds the old one
        for prefix, own in self._lost.items():
            if own is not None:
                self._lost[prefix] = torch.stack([rank.lost[prefix] for rank in ranks]).any(0)

        # A step that accumulates leaves its meters to each rank.
        are_meters_local = any(map(self._accumulates, self._lost or [""]))
        values = dict(self._values)
        steps = dict(self._steps)
        for name in dict.fromkeys(name for rank in ranks for name in rank.metrics):
            each = [rank.metrics[name] for rank in ranks if name in rank.metrics]
            is_even = all(rank.steps.get(name) == ranks[0].steps.get(name) for rank in ranks)
            if not is_even and isinstance(each[0], Meter) and not are_meters_local:
                raise other_names([name])
            if not is_even or isinstance(each[0], list):
                steps[name], values[name] = _merged_by_step(ranks, name)
            elif isinstance(each[0], Tensor) and _report_in(name) in _FAULTS:
                values[name] = torch.stack(each).amax(0)
            elif isinstance(each[0], Meter) and are_meters_local:
                values[name] = merged(each)
        self._values = values
        self._steps = steps

    def _phase(self, prefix: str) -> PhaseSteps:
        steps = self._steps[prefix + Report.LOSS]
        loss = self._values[prefix + Report.LOSS]
        flags = self.beside(prefix, Report.NONFINITE, steps)
        if flags is not None:
            bad = flags.bool()
        elif isinstance(loss, Mean):
            bad = ~loss.total.isfinite() & (loss.weight != 0)
        else:
            bad = ~loss.isfinite()
        lost = self._lost[prefix]
        return PhaseSteps(steps, loss, bad, bad if lost is None else lost)

    def _column(self, name: str, keep_bad: bool) -> Column:
        values = self._values[name]
        steps = self._steps[name]
        report = _report_in(name)
        # A flush reports no loss, so its phases are known only from the names.
        prefix = next(filter(name.startswith, self.phases), name.removesuffix(report))

        if isinstance(values, Tensor):
            if _METERS.get(report) is Sum:
                return Stacked(Sum(values))
            if _METERS.get(report) is Last:
                return [Last(values[-1])]
            if report == Report.GRAD_NORM:
                weights = self._applied(prefix, steps, values)
            else:
                weights = _by_step(self._examples[steps], values).expand_as(values)
            values = _means(torch.where(weights == 0, 0, values * weights), weights)

        column = Stacked(values) if isinstance(values, Meter) else values
        phase = None if keep_bad else self.phases.get(prefix)
        if phase and phase.steps != steps:
            phase = phase.only(steps)
        return phase.without_lost(column) if phase else column

    def _applied(self, prefix: str, steps: list[int], norms: Tensor) -> Tensor:
        """1 at each step whose gradient made an update, and 0 elsewhere."""
        applied = norms.isfinite()
        for report, wanted in ((Report.SKIPPED, 0), (Report.UPDATED, 1)):
            flags = self.beside(prefix, report, steps)
            if flags is not None:
                applied = applied & (flags == wanted)
        return applied.long()


def _phase_prefixes(names: Mapping[str, object]) -> list[str]:
    if Report.LOSS in names:  # beside a plain "loss", "x/loss" is a metric like any other
        return [""]
    return [name.removesuffix(Report.LOSS) for name in names if name.endswith(f"/{Report.LOSS}")]


def _merged_by_step(ranks: list[_Share], name: str) -> tuple[list[int], list[Meter]]:
    """The steps at which any rank has a metric, and for each the meter of all ranks."""
    by_step: dict[int, list[Meter]] = {}
    for rank in ranks:
        for step, meter in rank.meters(name):
            by_step.setdefault(step, []).append(meter)
    steps = sorted(by_step)
    return steps, [merged(by_step[step]) for step in steps]


def _fetch(name: str, values: list[Any], members: int | None) -> Any:
    """A metric's steps on the host: one tensor, one additive meter, or a list of meters."""
    first = values[0]
    if isinstance(first, Meter):
        if not is_additive(first):
            return tree.map_tensors(lambda leaf: leaf.detach().cpu(), values)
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
    """The flags of each step, shaped to broadcast against a metric."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))
