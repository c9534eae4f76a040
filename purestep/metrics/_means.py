"""Means and sums."""

from __future__ import annotations

import torch
from torch import Tensor

from purestep._values.meters import Mean, Meter
from purestep._values.scalars import as_scalar, widen


def weighted_mean(values: Tensor, weights: Tensor | None = None) -> Mean:
    """Σ weight·value / Σ weight. A value of weight 0 adds nothing, even if it is not finite.

    >>> float(ps.metrics.weighted_mean(torch.tensor([1.0, 3.0]), torch.tensor([1, 3])))
    2.5
    """
    if weights is None:
        return Mean(widen(values).sum(), values.numel())
    weights = widen(in_shape_of("weights", weights, values))
    values = widen(torch.where(weights == 0, 0, values))
    return Mean((values * weights).sum(), weights.sum())


class Total(Meter):
    total: Tensor

    def compute(self) -> Tensor:
        return self.total


def total(values: Tensor | float) -> Total:
    """A sum over all batches, such as of tokens. `fit` also logs it as ``<name>_per_second``.

    >>> mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
    >>> float(ps.metrics.total(mask).merge(ps.metrics.total(4)))
    7.0
    """
    if not isinstance(values, Tensor | int | float | torch.SymInt):
        raise TypeError(f"total takes a tensor or a number, not a {type(values).__name__}.")
    return Total(widen(as_scalar(values, None)).sum())


def in_shape_of(name: str, tensor: Tensor, example: Tensor) -> Tensor:
    """``tensor`` in the shape of ``example``. Broadcasting [n] with [n, 1] would be wrong."""
    if [n for n in tensor.shape if n != 1] != [n for n in example.shape if n != 1]:
        wanted = list(example.shape)
        given = list(tensor.shape)
        raise ValueError(f"{name} must have the shape {wanted}, not {given}.")
    return tensor.reshape(example.shape)
