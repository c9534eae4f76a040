"""Exact summaries of many steps' metrics."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.meters import Meter, elements, results
from purestep.metrics._binary import ExactAUC
from purestep.metrics._means import Total

# The loop's own meters, from which the rates follow.
EXAMPLES = "_examples"
TOTAL_TIME = "total_time"
RATE = "samples_per_second"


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


@dataclasses.dataclass
class Stacked:
    """An additive meter whose first axis is the step."""

    meter: Meter


Column = Stacked | list[Meter]
"""One metric over some steps. A meter with a ``merge`` of its own comes as a list."""


def merged(meters: list[Meter]) -> Meter:
    if len(meters) == 1:
        return meters[0]
    if type(meters[0]) is ExactAUC:
        return tree.map_tensors(lambda *parts: torch.cat(parts, -1), *meters)
    # In pairs, so that meters that keep their examples are copied log(n) times, not n.
    half = len(meters) // 2
    return merged(meters[:half]).merge(merged(meters[half:]))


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
        # Each name has its meters in parts, which are merged when they are read.
        self._meters = {name: [meter] for name, meter in (meters or {}).items()}
        self._room: dict[str, int] = {}

    @property
    def meters(self) -> dict[str, Meter]:
        self._meters = {name: [merged(parts)] for name, parts in self._meters.items()}
        return {name: parts[0] for name, parts in self._meters.items()}

    def add(self, columns: Mapping[str, Column]) -> None:
        for name, column in columns.items():
            if isinstance(column, Stacked):
                before = [merged(self._meters[name])] if name in self._meters else []
                self._meters[name] = [tree.map_tensors(_running_total, column.meter, *before)]
            elif column:
                parts = self._meters.setdefault(name, [])
                parts.append(merged(column))
                # A meter that keeps its examples is copied only when they have doubled.
                self._room[name] = self._room.get(name, 0) - _size(parts[-1])
                if self._room[name] <= 0:
                    parts[:] = [merged(parts)]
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

        examples = values.pop(EXAMPLES, None)
        seconds = values.get(TOTAL_TIME)
        if examples is not None and seconds:
            values[RATE] = examples / seconds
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
