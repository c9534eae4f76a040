"""Schedules that read more than the count: the epoch, the loss or a validation metric."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from purestep import pickled
from purestep._tracing.context import tracer
from purestep._values import checks, tree
from purestep._values.context import Context
from purestep._values.scalars import wide_float
from purestep._values.tree import Tree

T = TypeVar("T")


class StatefulSchedule:
    """A schedule with a memory in the state, and a sight of the `Context`."""

    def init(self, zero: Tensor) -> tuple[Tensor | float, Tree]:
        """The first value, and the schedule's memory."""
        raise NotImplementedError

    def advance(self, count: Tensor, memory: Any, context: Context) -> tuple[Tensor | float, Tree]:
        """The value for this update, and the memory after it."""
        raise NotImplementedError

    def first_value(self) -> float | None:
        """The setting that its memory begins at, if it has one."""
        return None


def require_plain(schedule: object, owner: str) -> None:
    if isinstance(schedule, StatefulSchedule):
        raise TypeError(
            f"{owner} cannot wrap by_epoch or plateau. Put by_epoch outermost, as in "
            "by_epoch(warmup(...)), and give plateau its own warmup=."
        )


@dataclasses.dataclass(frozen=True)
class _ByEpoch(StatefulSchedule):
    schedule: Callable[[Tensor], Tensor | float]
    start: int

    def init(self, zero: Tensor) -> tuple[Tensor | float, Tree]:
        return tracer().scheduled(self.schedule, zero), ()

    def advance(self, count: Tensor, memory: Any, context: Context) -> tuple[Tensor | float, Tree]:
        epoch = torch.zeros_like(count) + (context.epoch - self.start)
        return tracer().scheduled(self.schedule, epoch.clamp(min=0)), ()


def by_epoch(schedule: Callable[[Tensor], Tensor | float], *, start: int = 0) -> StatefulSchedule:
    """A schedule that counts the epochs since epoch ``start``, in place of updates.

    >>> lr = optim.schedules.by_epoch(optim.schedules.step(0.1, every=30))
    """
    require_plain(schedule, "by_epoch")
    if not callable(schedule):
        raise TypeError(f"by_epoch takes a schedule, but got {schedule!r}.")
    return _ByEpoch(schedule, checks.whole_number("start", start, least=0))


@pickled.by_name
@dataclasses.dataclass(frozen=True)
class _PlateauRule:
    monitor: str | None
    mode: str
    factor: float
    patience: int
    threshold: float
    cooldown: int
    floor: float
    warmup: int


@tree.node
class PlateauState:
    value: Tensor
    best: Tensor
    misses: Tensor
    resting: Tensor
    warming: Tensor
    trained: Tensor
    """Whether there was an update since the last report. If not, the report says nothing."""
    rule: _PlateauRule = tree.static()

    def reported(self, metrics: Mapping[str, float]) -> PlateauState:
        name = self.rule.monitor
        if name is None or name not in metrics:
            return self
        signal: Any = metrics[name]
        if self.best.ndim:  # each member of a population follows its own
            signal = self.best.new_tensor([metrics[f"{name}/{i}"] for i in range(len(self.best))])
        seen = tree.map_tensors(
            lambda new, old: torch.where(self.trained, new, old), self.seeing(signal), self
        )
        return dataclasses.replace(seen, trained=torch.zeros_like(self.trained))

    def seeing(self, signal: Tensor | float) -> PlateauState:
        """The state after one reading of the signal."""
        rule = self.rule
        # Times the sign, lower is always better.
        signal = (torch.zeros_like(self.best) + signal) * (1 if rule.mode == "min" else -1)
        margin = torch.where(self.best.isfinite(), self.best.abs() * rule.threshold, 0)
        awake = self.warming == 0
        better = awake & (signal < self.best - margin)
        misses = torch.where(better | ~awake | (self.resting > 0), 0, self.misses + 1)
        cut = misses > rule.patience
        return dataclasses.replace(
            self,
            value=torch.where(cut, (self.value * rule.factor).clamp(min=rule.floor), self.value),
            best=torch.where(better, signal, self.best),
            misses=torch.where(cut, 0, misses),
            resting=torch.where(cut, rule.cooldown, (self.resting - 1).clamp(min=0)),
        )


@dataclasses.dataclass(frozen=True)
class _Plateau(StatefulSchedule):
    peak: float
    start: float
    rule: _PlateauRule

    def first_value(self) -> float:
        return self.peak

    def init(self, zero: Tensor) -> tuple[Tensor | float, Tree]:
        memory = PlateauState(
            value=zero + self.peak,
            best=zero + math.inf,
            misses=zero.long(),
            resting=zero.long(),
            warming=zero.long() + self.rule.warmup,
            trained=zero > 0,
            rule=self.rule,
        )
        if self.rule.warmup:
            return self.start, memory
        return self.peak, memory

    def advance(self, count: Tensor, memory: Any, context: Context) -> tuple[Tensor | float, Tree]:
        if getattr(memory, "rule", None) != self.rule:
            raise ValueError("This state is of another schedule. Go on from step.adopt(state).")
        left = memory.warming.to(wide_float(count.device)) / max(self.rule.warmup, 1)
        value = memory.value + (self.start - memory.value) * left
        if self.rule.monitor is None:
            if context.loss is None:
                raise ValueError("plateau follows the loss: pass update() a Context with loss=.")
            memory = memory.seeing(context.loss.detach())
        return value, dataclasses.replace(
            memory,
            warming=(memory.warming - 1).clamp(min=0),
            trained=torch.ones_like(memory.trained),
        )


def plateau(
    peak: float,
    *,
    monitor: str | None = None,
    mode: Literal["min", "max"] = "min",
    factor: float = 0.1,
    patience: int = 10,
    threshold: float = 1e-4,
    cooldown: int = 0,
    floor: float = 0.0,
    warmup: int = 0,
    start: float = 0.0,
) -> StatefulSchedule:
    """A value that is cut when a signal stops improving.

    It rises from ``start`` to ``peak`` over ``warmup`` updates. After that, when more than
    ``patience`` readings in a row fail to beat the best by the fraction ``threshold``,
    value ← max(value·factor, floor), and ``cooldown`` readings are not held against it.

    The signal is each update's training loss; or ``monitor``, a name in the history such as
    ``"val/loss"``, which `fit` reports after each validation.

    >>> lr = optim.schedules.plateau(1e-3, monitor="val/accuracy", mode="max", patience=2)
    """
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
    peak = checks.finite_number("peak", peak)
    rule = _PlateauRule(
        monitor,
        mode,
        checks.real_number("factor", factor, 0.0, 1.0, below=True),
        checks.whole_number("patience", patience, least=0),
        checks.finite_number("threshold", threshold),
        checks.whole_number("cooldown", cooldown, least=0),
        checks.real_number("floor", floor, 0.0, peak),
        checks.whole_number("warmup", warmup, least=0),
    )
    return _Plateau(peak, checks.finite_number("start", start), rule)


def _monitors(value: object) -> bool:
    return isinstance(value, PlateauState) and value.rule.monitor is not None


def monitored_names(state: Tree) -> list[str]:
    """The metrics that the plateau schedules in a state wait for."""
    return [part.rule.monitor for part in tree.flatten(state, _monitors)[0] if _monitors(part)]


def report(state: T, metrics: Mapping[str, float]) -> T:
    """A state whose plateau schedules have seen the metrics that they monitor.

    `fit` calls it after each validation. Call it yourself in a loop of your own.

    >>> lr = optim.schedules.plateau(0.1, monitor="val/loss")
    >>> state = ps.init_state(nn.Linear(1, 1), optim.sgd(lr))
    >>> state = optim.report(state, {"val/loss": 0.3})
    """
    parts, structure = tree.flatten(state, _monitors)
    return structure.unflatten(  # type: ignore[return-value]
        part.reported(metrics) if _monitors(part) else part for part in parts
    )
