"""The exponential moving average of a model's weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import bundles, checks
from purestep._values.selection import is_finite
from purestep._values.tree import FrozenMap


@dataclasses.dataclass(frozen=True)
class EMA:
    """average ← decay·average + (1 − decay)·value, on one updating call in ``every``.

    Parameters and float buffers are averaged, in float32 or better; other buffers are copied.

    >>> ema = ps.EMA(0.75)
    >>> ema.update(ema.init({"w": torch.zeros(1)}), {"w": torch.ones(1)})["w"]
    tensor([0.2500])
    """

    decay: float
    every: int = 1

    def __post_init__(self) -> None:
        checks.real_number("The decay of ema", self.decay, 0.0, 1.0)
        checks.whole_number("every", self.every)

    def init(self, values: Mapping[str, Tensor]) -> FrozenMap:
        """An average that starts at the values."""
        return FrozenMap(
            (name, value.to(_average_dtype(value), copy=True)) for name, value in values.items()
        )

    def update(self, average: FrozenMap, values: Mapping[str, Tensor]) -> FrozenMap:
        """The average after seeing the values. Names that they lack stay as they are."""
        rows = {name: (average[name], new) for name, new in values.items()}
        return average | bundles.map_rows(self._blend, rows)

    def _blend(self, old: Any, new: Any) -> Any:
        new = new if new.dtype is old.dtype else new.to(old.dtype)
        if self.decay == 0 or not (old.dtype.is_floating_point or old.dtype.is_complex):
            return new
        if type(old) is bundles.Bundle:  # no kernel for lists chooses element by element
            return old.cut(self._blend(old.flat(), new.flat())).clone()
        # A buffer may hold infinities, such as a mask's, and their difference is NaN.
        finite = old.isfinite() if old.is_complex() else is_finite(old)
        old = old.lerp(new, 1 - self.decay)  # frees a bundle's flat copy
        return torch.where(finite, old, new)


def _average_dtype(value: Tensor) -> torch.dtype:
    if not value.is_floating_point():
        return value.dtype
    return torch.promote_types(value.dtype, torch.float32)
