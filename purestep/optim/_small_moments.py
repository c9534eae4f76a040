"""Moments that are stored in 16 or 8 bits, and computed with in the parameter's dtype.

Both round stochastically. Adam's second moment moves by a thousandth of itself in a step, so
rounding to the nearest value would hold it still.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._values.randomness import LOW_32, scramble
from purestep._values.transform_state import BLOCK, SCALES
from purestep.optim._counts import Factors, FactorsFor
from purestep.optim._formula import Formula, Moved, Slot
from purestep.optim._hyperparams import Scalar

DTYPES = (torch.bfloat16, torch.int8)
_BFLOAT16_BITS = 7  # of its fraction
_TINY = torch.finfo(torch.float32).tiny
_SPREAD = (1 + math.sqrt(5)) / 2
"""Neighbouring values get dithers that lie far apart."""


def require_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(
            "moment_dtype must be torch.bfloat16, torch.int8, or None for the parameter's own, "
            f"but is {dtype!r}."
        )


def zeros(param: Tensor, names: Mapping[str, object], dtype: torch.dtype) -> Slot:
    if dtype is torch.bfloat16:
        return {name: torch.zeros_like(param, dtype=dtype) for name in names}
    blocks = -(-param.numel() // BLOCK)
    slot = {name: param.new_zeros(param.shape, dtype=dtype) for name in names}
    return slot | {name + SCALES: param.new_zeros(blocks, dtype=torch.float32) for name in names}


def with_dither(factors_for: FactorsFor) -> FactorsFor:
    """Adds a last factor in [0, 1): a hash of the count, and so equal on all ranks."""

    def factors(h: dict[str, Scalar], count: Scalar) -> Factors:
        hashed: Scalar
        if isinstance(count, Tensor):
            hashed = scramble((count.long() + 1) & LOW_32).to(count.dtype)
        else:
            hashed = scramble((int(count) + 1) & LOW_32)
        return *factors_for(h, count), hashed / 2**32

    return factors


def on_stored_moments(formula: Formula, dtype: torch.dtype) -> Formula:
    """A formula for moments of a small dtype, whose factors are from `with_dither`."""
    wrapped = _in_bfloat16 if dtype is torch.bfloat16 else _in_blocks

    def stored(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
        if grad.requires_grad:
            raise ValueError(
                "No gradient passes through rounded moments. To differentiate through a step, "
                "leave moment_dtype out."
            )
        return wrapped(formula, grad, param, slot, factors[:-1], factors[-1])

    return stored


def _in_bfloat16(
    formula: Formula, grad: Tensor, param: Tensor, slot: Slot, factors: Factors, dither: Scalar
) -> Moved:
    update, new = formula(grad, param, {k: x.to(param.dtype) for k, x in slot.items()}, factors)
    return update, {name: _to_bfloat16(moment, dither) for name, moment in new.items()}


def _to_bfloat16(values: Tensor, dither: Scalar) -> Tensor:
    """Noise as wide as the gap between two values makes rounding to the nearest one unbiased."""
    exponent = values.abs().clamp(min=_TINY).log2().floor()
    gap = (exponent - _BFLOAT16_BITS).exp2()
    noise = (_uniform(values.abs() / gap, dither) - 0.5) * gap
    return torch.where(values == 0, 0, values + noise).to(torch.bfloat16)


def _uniform(positions: Tensor, dither: Scalar) -> Tensor:
    """In [0, 1). It is as random as the dither, and does not depend on where an element lies."""
    shifted = positions.floor() * _SPREAD + dither
    return shifted - shifted.floor()


def _in_blocks(
    formula: Formula, grad: Tensor, param: Tensor, slot: Slot, factors: Factors, dither: Scalar
) -> Moved:
    names = [name for name in slot if not name.endswith(SCALES)]
    old = {name: _decoded(name, slot[name], slot[name + SCALES]).to(param.dtype) for name in names}
    update, moments = formula(_blocks(grad), _blocks(param), old, factors)
    new = {}
    for name in names:
        codes, scales = _encoded(name, moments[name].float(), dither)
        new[name + SCALES] = scales
        new[name] = _shaped_like(param, codes)
    return _shaped_like(param, update), {name: new[name] for name in slot}


def _blocks(tensor: Tensor) -> Tensor:
    """A row for each block. The last is filled with zeros."""
    flat = tensor.reshape(-1)
    lacking = -len(flat) % BLOCK
    if lacking:
        flat = F.pad(flat, (0, lacking))
    return flat.view(-1, BLOCK)


def _shaped_like(param: Tensor, blocks: Tensor) -> Tensor:
    if blocks.numel() == param.numel():
        return blocks.view(param.shape)
    return blocks.view(-1)[: param.numel()].view(param.shape).clone()


# A code is a root of the value's share of its block's largest. So small values keep some digits.
# Of a signed moment it is 127·√share, and of a square 255·∜share, less 256 from 128 on.


def _is_square(name: str) -> bool:
    return name.endswith("_sq")


def _share(name: str, levels: Tensor) -> Tensor:
    """For a code's magnitude, counted from 0."""
    if _is_square(name):
        return (levels * (1 / 255)).square().square()
    return (levels * (1 / 127)).square()


def _decoded(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    levels = _blocks(codes).float()
    if _is_square(name):
        return _share(name, torch.where(levels < 0, levels + 256, levels)) * scales[:, None]
    return _share(name, levels) * levels.sign() * scales[:, None]


def _encoded(name: str, blocks: Tensor, dither: Scalar) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(1)
    shares = blocks.abs() / scales[:, None].clamp(min=_TINY)
    if _is_square(name):
        roots = shares.sqrt().sqrt() * 255
    else:
        roots = shares.sqrt() * 127
    below = roots.floor()
    low = _share(name, below)
    high = _share(name, below + 1)
    levels = below + (shares - low > _uniform(roots, dither) * (high - low))
    if not _is_square(name):
        return (levels.clamp(max=127) * blocks.sign()).to(torch.int8), scales
    # A square that rounded to 0 would leave only eps to divide by.
    levels = torch.where(blocks > 0, levels.clamp(1, 255), 0)
    return torch.where(levels > 127, levels - 256, levels).to(torch.int8), scales


def decoded(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """A moment's values, in float32."""
    return _shaped_like(codes, _decoded(name, codes, scales))


def encoded(name: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales for a moment's values."""
    codes, scales = _encoded(name, _blocks(values), 0.5)
    return _shaped_like(values, codes), scales
