"""The linear algebra of the methods. A factorisation that fails gives NaN, and never raises."""

from __future__ import annotations

import torch
from torch import Tensor

from purestep._tracing.opaque import call_opaque

_FORMED_AT_ONCE = 2**18  # elements of each example's gradient


def working(tensor: Tensor) -> Tensor:
    """In float32 or better."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def gram(rows: Tensor) -> Tensor:
    """Σ row·rowᵀ, over all axes but the last."""
    rows = rows.reshape(-1, rows.shape[-1])
    return rows.T @ rows


def second_moment(inputs: Tensor) -> Tensor:
    """The mean of a·aᵀ, over inputs of [examples, positions, features]."""
    return gram(inputs) / (inputs.shape[0] * inputs.shape[1])


def squared_gradients(deltas: Tensor, inputs: Tensor) -> Tensor:
    """Σ(δᵀa)² over examples, element by element, from two of [examples, positions, features]."""
    if inputs.shape[1] == 1:
        return deltas[:, 0].square().T @ inputs[:, 0].square()
    rows = max(1, _FORMED_AT_ONCE // inputs.shape[2])
    return torch.cat([(some.mT @ inputs).square().sum(0) for some in deltas.split(rows, 2)])


def running_mean(old: Tensor, new: Tensor, decay: Tensor | float, started: Tensor) -> Tensor:
    """decay·old + (1 − decay)·new, and just ``new`` the first time."""
    return new + (old - new) * (started.to(old.dtype) * decay)


def damped_inverse(matrix: Tensor, damping: Tensor | float) -> Tensor:
    """(matrix + damping·I)⁻¹, for a positive semi-definite matrix or a stack of them."""
    eye = identity(matrix.shape[-1], matrix)
    factor, info = torch.linalg.cholesky_ex(matrix + eye * damping)
    failed = (info != 0).any() | ~factor.diagonal(0, -2, -1).isfinite().all()
    return torch.cholesky_inverse(torch.where(failed, eye, factor)).masked_fill(failed, torch.nan)


def _eigen(_: object, matrix: Tensor) -> tuple[Tensor, Tensor]:
    try:
        return tuple(torch.linalg.eigh(matrix))
    except torch.linalg.LinAlgError:  # it has no form that reports a failure as a value
        return torch.full_like(matrix[0], torch.nan), matrix


def _unit_eigen(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The eigenpairs of matrix/size, or of I if that is not usable; the size; and whether it is."""
    size = matrix.diagonal().amax()
    usable = size.isfinite() & (size > 0)
    unit = torch.where(usable, matrix / size, identity(len(matrix), matrix))
    values, vectors = call_opaque("eigh", _eigen, (unit.diagonal().clone(), unit), unit)
    return values, vectors, size, usable


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of a positive semi-definite matrix: the eigenvalues, rising, and the vectors as columns."""
    values, vectors, size, _ = _unit_eigen(matrix)
    # In the layout that a loaded state has, since a product's rounding depends on it.
    return values.clamp(min=0) * size, vectors.contiguous()


def inverse_root(matrix: Tensor, damping: Tensor | float, degree: int) -> Tensor:
    """(matrix + damping·eigmax·I)^(−1/degree); the identity for a matrix of zeros."""
    values, vectors, size, usable = _unit_eigen(matrix)
    damped = values.clamp(min=0) + damping * values[-1]
    # Below the rounding error of the largest, an eigenvalue is noise.
    values = damped.maximum(values[-1] * torch.finfo(values.dtype).eps)
    scale = torch.where(usable, values * size, 1) ** (-1 / degree)
    return ((vectors * scale) @ vectors.T).masked_fill(~size.isfinite(), torch.nan)


def bfgs_update(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The symmetric matrix nearest to ``inverse`` that maps ``change`` to ``step``.

    H ← (I − ρsyᵀ)·H·(I − ρysᵀ) + ρssᵀ with ρ = 1/sᵀy. A pair of no curvature changes nothing.
    """
    curvature = step @ change
    mapped = inverse @ change
    rho = torch.where(curvature <= 0, 0, 1 / curvature)
    half = rho * ((1 + rho * (change @ mapped)) / 2 * step - mapped)
    return inverse + (torch.outer(half, step) + torch.outer(step, half))
