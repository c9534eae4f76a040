"""Each parameter's number of updates, as one vector, and the factors that follow from it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from purestep._values.scalars import wide_float
from purestep._values.selection import known
from purestep._values.transform_state import TransformState
from purestep.optim._hyperparams import Scalar

Factors = tuple[Scalar, ...]
FactorsFor = Callable[[dict[str, Scalar], Scalar], Factors]
"""(hyperparameters, updates before this one) -> factors. It gets one count or the whole vector."""


class Counts:
    """The counts around one update, in which the ``moving`` parameters have a gradient."""

    def __init__(
        self, state: TransformState, moving: Collection[str], factors_for: FactorsFor | None
    ) -> None:
        self._names = sorted(state.slots)
        self._factors_for = factors_for
        self._before: Any = state.counts
        self.after: Any = None
        if state.counts is not None:
            self.after = self._advanced(moving)
        self._factors: dict[str, Factors] = {}
        self._steps: dict[str, Tensor] = {}

    @staticmethod
    def first(params: Mapping[str, Tensor]) -> Tensor | None:
        if not params:
            return None
        return next(iter(params.values())).new_zeros(len(params), dtype=torch.int64)

    def _advanced(self, moving: Collection[str]) -> Tensor:
        moved = self._before + 1
        if len(moving) == len(self._names):
            return moved
        # Slices, as a mask would have to be copied from the host.
        slices = []
        start = 0
        for moves, run in itertools.groupby(self._names, moving.__contains__):
            end = start + len(list(run))
            source = moved if moves else self._before
            slices.append(source[start:end])
            start = end
        return torch.cat(slices)

    def _as_scalars(self) -> dict[str, Tensor]:
        counts = known(self.after)
        if isinstance(counts, Tensor):
            return dict(zip(self._names, counts.float().unbind(), strict=True))
        scalars = {count: torch.scalar_tensor(count, device="cpu") for count in set(counts)}
        return dict(zip(self._names, map(scalars.__getitem__, counts), strict=True))

    def steps(self, names: Sequence[str]) -> list[Tensor]:
        """Some parameters' counts after the update, as a fused kernel takes them."""
        if not self._steps:
            self._steps = self._as_scalars()
        return [self._steps[name] for name in names]

    def factors(self, h: dict[str, Scalar]) -> dict[str, Factors]:
        """Each parameter's factors, with no arithmetic of its own."""
        if not self._factors:
            self._factors = dict(zip(self._names, self._each(h), strict=False))
        return self._factors

    def _each(self, h: dict[str, Scalar]) -> Iterable[Factors]:
        if self._factors_for is None or self._before is None:
            return itertools.repeat(())
        counts = known(self._before)
        if isinstance(counts, list):  # mostly all equal
            by_count = {count: self._factors_for(h, count) for count in set(counts)}
            return [by_count[count] for count in counts]
        columns = [
            factor.unbind() if getattr(factor, "ndim", 0) else [factor] * len(self._names)
            for factor in self._factors_for(h, counts.to(wide_float(counts.device)))
        ]
        return zip(*columns, strict=True)

    def factors_of_group(self, h: dict[str, Scalar], names: Sequence[str]) -> Factors:
        """As operands for a bundle: one value that all share, or a tuple."""
        columns = zip(*map(self.factors(h).__getitem__, names), strict=True)
        return tuple(each[0] if len(set(map(id, each))) == 1 else each for each in columns)
