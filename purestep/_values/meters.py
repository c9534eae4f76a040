"""Meters: totals that merge exactly, and become a number at the end."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, Self, dataclass_transform

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.scalars import as_scalar, wide_float, widen
from purestep._values.selection import known_float

MOST_ELEMENTS = 1024


@dataclass_transform(frozen_default=True, field_specifiers=(tree.static,))
class Meter:
    """An immutable summary of some examples. ``float(meter)`` is its value.

    A subclass lists its totals as tensor fields and defines `compute`. Totals are added when
    meters merge, in 64 bits, and all zeros stand for no examples.

    >>> class RootMeanSquare(ps.metrics.Meter):
    ...     squares: torch.Tensor
    ...     count: torch.Tensor
    ...     def compute(self):
    ...         return (self.squares / self.count).sqrt()
    >>> one = RootMeanSquare(torch.tensor(2.0), torch.tensor(1))
    >>> float(one.merge(RootMeanSquare(torch.tensor(16.0), torch.tensor(1))))
    3.0
    """

    def __init_subclass__(cls) -> None:
        tree.node(cls)

    def compute(self) -> Tensor:
        """The value, as a tensor: a scalar, or one with an element for each class, say."""
        raise NotImplementedError(f"{type(self).__name__} must define compute().")

    def merge(self, other: Self) -> Self:
        """The meter of both meters' examples."""
        return tree.map_tensors(lambda a, b: widen(a) + widen(b), self, other)

    def __float__(self) -> float:
        value = self.compute()
        if not _is_number(value):
            raise ValueError(
                f"This {type(self).__name__} holds {tree.describe(value)}, not one number. "
                "Use .compute() for all of them."
            )
        return _as_float(value)

    def item(self) -> float:
        """The value as a Python number, as for a tensor."""
        return float(self)

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        return format(float(self), specification)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _as_float(number: Any) -> float:
    return float(number.detach() if isinstance(number, Tensor) else number)


def results(name: str, meter: Meter) -> dict[str, float | Tensor]:
    """A meter's value by name, as a number if it is one. A dict gives ``<name>/<key>`` for each."""
    value = meter.compute()
    if isinstance(value, Tensor):
        parts = {"": value}
    else:
        parts = tree.named_leaves(value)
    named: dict[str, float | Tensor] = {}
    for path, part in parts.items():
        key = f"{name}/{path}" if path else name
        named[key] = _as_float(part) if _is_number(part) else part
    return named


def elements(values: Mapping[str, float | Tensor]) -> dict[str, float]:
    """Numbers alone, with ``<name>[i]`` for a tensor's. One too large for a log is left out."""
    numbers: dict[str, float] = {}
    for name, value in values.items():
        if not isinstance(value, Tensor):
            numbers[name] = value
        elif value.numel() <= MOST_ELEMENTS:
            places = itertools.product(*([f"[{i}]" for i in range(n)] for n in value.shape))
            names = (name + "".join(place) for place in places)
            numbers.update(zip(names, map(float, value.flatten().tolist()), strict=True))
    return numbers


def is_additive(meter: object) -> bool:
    """Whether meters merge by adding their totals, so that one all-reduce can merge them."""
    return isinstance(meter, Meter) and type(meter).merge is Meter.merge


class Mean(Meter):
    """The mean Σtotal / Σweight, over batches, micro-batches and ranks. NaN with no weight.

    As a loss, it makes the objective exact when batches hold unequal numbers of tokens or unequal
    sample weights. As a metric, it is a weighted mean.

    >>> float(ps.Mean(torch.tensor(4.0), 4).merge(ps.Mean(torch.tensor(3.0), 1)))
    1.4
    """

    total: Tensor
    weight: Tensor

    def __init__(self, total: Tensor | float, weight: Tensor | float) -> None:
        device = total.device if isinstance(total, Tensor) else getattr(weight, "device", None)
        for name, value in (("total", total), ("weight", weight)):
            scalar = as_scalar(value, device)
            if scalar.ndim:
                raise ValueError(
                    f"ps.Mean needs a scalar {name}, but got {tree.describe(value)}. "
                    f"Pass {name}.sum()."
                )
            object.__setattr__(self, name, scalar)

    def compute(self) -> Tensor:
        return self.total.to(wide_float(self.total.device)) / self.weight

    def __add__(self, term: Tensor | float) -> Mean:
        """The mean plus a term, such as a regulariser."""
        if isinstance(term, Meter):
            raise TypeError("Add one ps.Mean's .compute() to the other, or join them with merge().")
        return Mean(self.total + term * self.weight.to(self.total.dtype), self.weight)

    def __mul__(self, factor: Tensor | float) -> Mean:
        return Mean(self.total * factor, self.weight)

    __radd__ = __add__
    __rmul__ = __mul__


def as_meter(name: str, value: object, examples: int, device: torch.device) -> Meter:
    """A metric as a meter. A tensor or number counts as a mean over the batch's examples."""
    if isinstance(value, Meter):
        return value
    if not isinstance(value, Tensor | int | float | torch.SymInt):
        raise TypeError(
            f"The metric {name!r} is a {type(value).__name__}. "
            "Return a tensor, a number or a meter such as ps.Mean(total, weight)."
        )
    tensor = as_scalar(value, device)
    if tensor.ndim:
        mean = known_float(tensor.to(wide_float(tensor.device)).mean())
    else:
        mean = known_float(tensor)
    return Mean(as_scalar(mean * examples, tensor.device), examples)
