"""Each parameter's number of updates, as one vector, and the factors that follow from it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from purestep._values.meters import wide_float
from purestep._values.tracing import is_free_to_read
from purestep.optim._hyperparams import Scalar

Factors = tuple[Scalar, ...]
FactorsFor = Callable[[dict[str, Scalar], Scalar], Factors]
"""(hyperparameters, updates before this one) -> factors. It gets one count or the whole vector."""


def advanced(counts: Tensor, names: Sequence[str], moving: Collection[str]) -> Tensor:
    """The counts, with one more for those of the names that are moving."""
    moved, pieces, start = counts + 1, [], 0
    if len(moving) == len(names):
        return moved
    # Slices, as a mask would have to be copied from the host.
    for moves, run in itertools.groupby(names, moving.__contains__):
        length = len(list(run))
        pieces.append((moved if moves else counts)[start : start + length])
        start += length
    return torch.cat(pieces)


def factors_by_name(
    factors_for: FactorsFor, h: dict[str, Scalar], counts: Tensor, names: Sequence[str]
) -> dict[str, Factors]:
    """Each parameter's factors, with no arithmetic of its own."""
    if is_free_to_read(counts):
        numbers = counts.tolist()
        distinct = {count: factors_for(h, count) for count in set(numbers)}
        return {name: distinct[count] for name, count in zip(names, numbers, strict=True)}
    columns = [
        factor.unbind() if getattr(factor, "ndim", 0) else [factor] * len(names)
        for factor in factors_for(h, counts.to(wide_float(counts.device)))
    ]
    return dict(zip(names, zip(*columns, strict=True), strict=True))
