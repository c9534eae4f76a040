"""Conjugate gradients, in a fixed number of iterations that read no value on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from purestep._values.selection import surely


class Solution(NamedTuple):
    """An approximate x with Ax = b.

    Attributes:
        iterations: Those that moved x.
        residual: |b − Ax| / |b|.
        met_negative: Whether it stopped at a direction p with pᵀAp ≤ 0.
    """

    x: Tensor
    iterations: Tensor
    residual: Tensor
    met_negative: Tensor


def _root(square: Tensor) -> Tensor:
    """√square, or 1 for 0: something to divide by, whose gradient is finite too."""
    return torch.where(square == 0, 1, square).sqrt()


def solve(
    product: Callable[[Tensor], Tensor], b: Tensor, iterations: int, tolerance: float
) -> Solution:
    """Solves Ax = b from x = 0, for the symmetric A with Av = ``product(v)``.

    It stops on convergence, and before a direction without positive curvature; if that is the
    first, x is b (Nocedal and Wright, algorithm 7.1). The iterations after a stop change nothing.
    A product that is not finite makes x NaN.
    """
    # Products are taken of unit vectors, which stay in the range of float16.
    size = _root(b @ b)
    x = torch.zeros_like(b)
    r = b / size
    p = r
    square = r @ r
    least = max(tolerance, torch.finfo(b.dtype).eps) ** 2
    running = square > least
    count = torch.zeros_like(square, dtype=torch.int64)
    negative = torch.zeros_like(running)
    broken = ~size.isfinite()

    for _ in range(iterations):
        if surely(running, False):
            break
        length = _root(p @ p)
        unit = p / length
        mapped = product(unit)
        curvature = unit @ mapped
        broken = broken | (running & ~curvature.isfinite())
        negative = negative | (running & (curvature <= 0))
        running = running & (curvature > 0)
        distance = square / torch.where(running, length * curvature, 1)
        x = torch.where(running, x + distance * unit, x)
        r = torch.where(running, r - distance * mapped, r)
        before = square
        square = r @ r
        count = count + running
        running = running & (square > least)
        p = torch.where(running, r + square / torch.where(running, before, 1) * p, p)

    x = torch.where(count == 0, b, x * size).masked_fill(broken, torch.nan)
    return Solution(x, count, square.detach().sqrt(), negative)
