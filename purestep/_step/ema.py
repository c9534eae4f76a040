"""The exponential moving average of a model's weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._tracing.context import tracer
from purestep._values import bundles, checks
from purestep._values.scalars import as_scalar, wide_float
from purestep._values.selection import Flag, is_finite, known, select
from purestep._values.state import TrainState, frozen_names
from purestep._values.tree import FrozenMap
from purestep.optim._stateful_schedules import StatefulSchedule

COUNT = ".count"  # no parameter's name begins with a dot
Schedule = Callable[[Tensor], Tensor | float]


@dataclasses.dataclass(frozen=True)
class EMA:
    """average ← decay·average + (1 − decay)·value, on one updating call in ``every``.

    Parameters and float buffers are averaged, in float32 or better; other buffers are copied. In a
    step, a frozen parameter stands for its own EMA. ``decay`` may be a schedule of the number of
    times that the EMA has moved, which it then keeps under the name ``".count"``.

    >>> ema = ps.EMA(0.75)
    >>> ema.update(ema.init({"w": torch.zeros(1)}), {"w": torch.ones(1)})["w"]
    tensor([0.2500])
    >>> warm = ps.EMA(lambda count: ((1 + count) / (10 + count)).clamp(max=0.999))
    >>> warm.update(warm.init({"w": torch.zeros(1)}), {"w": torch.ones(1)})["w"]
    tensor([0.9000])
    """

    decay: float | Schedule
    every: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.decay, StatefulSchedule):
            raise TypeError(
                "The decay of ema cannot follow by_epoch or plateau. Give it a function of the "
                "number of times that the EMA has moved, such as schedules.linear."
            )
        if callable(self.decay):
            first = self.decay(torch.zeros((), dtype=torch.float64))
            checks.real_number("The first decay of ema", first, 0.0, 1.0)
        else:
            checks.real_number("The decay of ema", self.decay, 0.0, 1.0)
        checks.whole_number("every", self.every)

    def init(self, values: Mapping[str, Tensor]) -> FrozenMap:
        """An EMA that starts at the values."""
        average = {name: x.to(_ema_dtype(x), copy=True) for name, x in values.items()}
        if callable(self.decay):
            average[COUNT] = next(iter(values.values())).new_zeros((), dtype=torch.int64)
        return FrozenMap(average)

    def update(self, average: FrozenMap, values: Mapping[str, Tensor]) -> FrozenMap:
        """The EMA after seeing the values. Names that they lack stay as they are."""
        rows = {name: (average[name], new) for name, new in values.items()}
        if not callable(self.decay):
            return average | bundles.map_rows(functools.partial(_blend, 1 - self.decay), rows)
        if COUNT not in average:
            raise ValueError("This EMA has no count for its decay. Use the step's own init().")
        count = average[COUNT]
        decay = tracer().scheduled(self.decay, count.to(wide_float(count.device)))
        decay = as_scalar(decay, count.device)
        rate = known(1 - decay.to(count.device).clamp(0, 1))
        moved = bundles.map_rows(functools.partial(_blend, rate), rows)
        return average | moved | {COUNT: count + 1}


def _blend(rate: Any, old: Any, new: Any) -> Any:
    if new.dtype is not old.dtype:
        new = new.to(old.dtype)
    is_tensor = isinstance(rate, Tensor)
    if (not is_tensor and rate == 1) or not (old.dtype.is_floating_point or old.dtype.is_complex):
        return new
    if type(old) is bundles.Bundle:  # no kernel for lists chooses element by element
        return old.unflatten(_blend(rate, old.flat(), new.flat())).clone()
    # A buffer may hold infinities, such as a mask's, and their difference is NaN.
    finite = old.isfinite() if old.is_complex() else is_finite(old)
    old = old.lerp(new, rate.to(old.dtype) if is_tensor else rate)  # frees a bundle's flat copy
    return torch.where(finite, old, new)


def first_ema(ema: EMA, state: TrainState) -> FrozenMap:
    values, frozen = _parted(state, ())
    return state.params | ema.init(values) | frozen


def next_ema(ema: EMA, state: TrainState, trainable: Iterable[str], when: Flag) -> FrozenMap:
    """A state may come from before some of the step's ``trainable`` weights were unfrozen."""
    values, frozen = _parted(state, trainable)
    return select(when, ema.update(state.ema, values), state.ema) | frozen


def _parted(
    state: TrainState, trainable: Iterable[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights to average, and the frozen ones."""
    values = {**state.params, **state.buffers}
    names = frozen_names(state)
    trained = set(trainable) if names else ()
    return values, {n: values.pop(n) for n in names if n in values and n not in trained}


def _ema_dtype(value: Tensor) -> torch.dtype:
    if not value.is_floating_point():
        return value.dtype
    return torch.promote_types(value.dtype, torch.float32)
