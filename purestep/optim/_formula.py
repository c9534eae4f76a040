"""What an optimizer's formula is, and the arithmetic that it may use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purestep.optim._counts import Factors
from purestep.optim._hyperparams import Scalar

Slot = dict[str, Tensor]
Moved = tuple[Tensor, Slot]
Formula = Callable[[Tensor, Tensor, Slot, Factors], Moved]
"""(gradient, parameter, its moments, the factors for its count) -> (update, next moments)

On a GPU the tensors may be `Bundle` values, so a formula uses only the operators of those.
"""
Kernel = Callable[[dict[str, Scalar], Any, Any, dict[str, Any], Callable[[], Any]], Any]
"""A formula's result for bundles from one of torch's fused kernels, or None if it has none.

It gets the hyperparameters, the gradient, the parameter, the moments, and a way to their counts.
"""


def add_scaled(base: Any, factor: Scalar, other: Any) -> Any:
    """base + factor·other"""
    if isinstance(factor, Tensor | tuple):
        return base + other * factor
    if not factor:
        return base
    return base.add(other, alpha=factor)


def blend(average: Tensor, value: Tensor, weight: Scalar) -> Tensor:
    """average + weight·(value − average)"""
    if isinstance(weight, Tensor):
        return average + (value - average) * weight
    return average.lerp(value, weight)


def blend_square(average: Tensor, value: Tensor, weight: Scalar) -> Tensor:
    """average + weight·(value² − average)"""
    if isinstance(weight, Tensor):
        return average + (value * value - average) * weight
    return (average * (1 - weight)).addcmul_(value, value, value=weight)


def root(squares: Tensor) -> Tensor:
    """√squares, with a slope of 0 in place of infinity at 0, for callers who differentiate."""
    if not squares.requires_grad:
        return squares.sqrt()
    positive = squares > 0
    return torch.where(positive, torch.where(positive, squares, 1).sqrt(), 0)
