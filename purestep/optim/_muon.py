"""Muon: momentum, with each matrix's singular values brought near 1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module.gathering import full_tensors, in_turn
from purestep._module.layout import ModuleLayout, held
from purestep._values import checks, globs
from purestep._values.context import Context
from purestep._values.placement import in_force
from purestep._values.transform_state import TransformState
from purestep.optim import _parts
from purestep.optim._formula import Slot
from purestep.optim._hyperparams import Scalar, Setting, Settings
from purestep.optim._per_parameter import densified
from purestep.optim._scaling import scale_by_learning_rate
from purestep.optim._stacks import map_stacked, refuse
from purestep.optim._transform import Named, Transform, chain, keeping_sign, named_transform

Coefficients = tuple[float, float, float]
Adjustment = Literal["original", "match_rms_adamw"] | None
_QUINTIC = (3.4445, -4.775, 2.0315)
_GAINS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_RECIPE = 'Write optim.partition({optim.hidden_matrices(model): optim.muon(), "*": optim.adamw()}).'


def muon(
    lr: Setting = 1e-3,
    weight_decay: Setting = 0.1,
    momentum: Setting = 0.95,
    nesterov: bool = True,
    ns_coefficients: Coefficients = _QUINTIC,
    eps: Setting = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Adjustment = None,
    *,
    ns_dtype: torch.dtype = torch.bfloat16,
) -> Transform:
    """Muon (Jordan et al., 2024): θ ← θ − lr·(orthogonalize(u) + weight_decay·θ).

    b ← momentum·b + (1 − momentum)·g, and u is b, or with ``nesterov`` the same blend of the new b
    and g. It takes matrices and convolution kernels. `orthogonalize` explains the other arguments.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> hidden = optim.hidden_matrices(model)
    >>> optimizer = optim.partition({hidden: optim.muon(0.02), "*": optim.adamw(1e-3)})
    """
    if isinstance(momentum, int | float):
        checks.real_number("momentum", momentum, most=1, below=True)
    return chain(
        _parts.momentum(momentum, nesterov, average=True),
        orthogonalize(ns_coefficients, eps, ns_steps, adjust_lr_fn, ns_dtype=ns_dtype),
        _parts.add_decayed_weights(weight_decay),
        scale_by_learning_rate(lr),
    )


def orthogonalize(
    ns_coefficients: Coefficients = _QUINTIC,
    eps: Setting = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Adjustment = None,
    *,
    ns_dtype: torch.dtype = torch.bfloat16,
) -> Transform:
    """Turns each matrix U·S·Vᵀ into nearly U·Vᵀ, by the Newton-Schulz iteration.

    X starts as the matrix over its Frobenius norm, and X ← a·X + b·(XXᵀ)·X + c·(XXᵀ)²·X. A tensor
    with more axes, such as a convolution's kernel, is a matrix with its first axis as the rows.

    Args:
        ns_coefficients: a, b and c. The defaults leave singular values between 0.7 and 1.2.
        eps: The least norm to divide by.
        ns_steps: The number of iterations.
        adjust_lr_fn: A factor on the result. ``"original"`` or None is √max(1, rows/columns).
            ``"match_rms_adamw"`` is 0.2·√max(rows, columns), with which AdamW's rates carry over.
        ns_dtype: What the iteration rounds to. torch's is always bfloat16.

    >>> part, grads = optim.orthogonalize(), {"w": torch.tensor([[100.0, 0.0], [0.0, 1.0]])}
    >>> part.update(grads, part.init(grads), grads)[0]["w"].round().abs()
    tensor([[1., 0.],
            [0., 1.]])
    """
    if not isinstance(ns_coefficients, tuple | list) or len(ns_coefficients) != 3:
        raise TypeError(f"ns_coefficients must be three numbers, but is {ns_coefficients!r}.")
    a, b, c = (checks.finite_number("ns_coefficients", x, -math.inf) for x in ns_coefficients)
    checks.whole_number("ns_steps", ns_steps)
    if adjust_lr_fn not in (None, *_GAINS):
        choices = " or ".join(map(repr, _GAINS))
        raise ValueError(f"adjust_lr_fn must be {choices}, but is {adjust_lr_fn!r}.")
    if ns_dtype not in (torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"ns_dtype must be torch.bfloat16, float32 or float64, not {ns_dtype!r}.")
    settings = Settings(eps=eps)
    gain_for = _GAINS[adjust_lr_fn or "original"]
    warn_once = checks.WarnOnce()

    def init(params: Named) -> TransformState:
        refuse("Muon", [n for n, p in params.items() if p.ndim < 2], "vectors or scalars", _RECIPE)
        refuse("Muon", [n for n, p in params.items() if p.is_complex()], "complex parameters")
        return TransformState(settings.init(params), {})

    def update(
        grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        h, hyper = settings.advance(state.hyper, context)

        def iterated(stack: Slot) -> Slot:
            grad = stack["grad"]
            rows = grad.shape[1]
            columns = math.prod(grad.shape[2:])
            x = _newton_schulz(grad.flatten(2), (a, b, c), ns_steps, h["eps"], ns_dtype)
            return {"grad": x.to(grad.dtype).reshape(grad.shape) * gain_for(rows, columns or 1)}

        updates: dict[str, Tensor] = {}
        placement = in_force()
        for names in in_turn(placement, grads):
            dense = {name: densified("Muon", grads[name], warn_once) for name in names}
            dense = full_tensors(placement, dense)
            done = map_stacked(iterated, {name: {"grad": grad} for name, grad in dense.items()})
            full = {name: slot["grad"] for name, slot in done.items()}
            updates |= placement.shards(full) if placement else full
        return {name: updates[name] for name in grads}, TransformState(hyper, {})

    return keeping_sign(named_transform(init, update, draws=settings.may_draw))


def _newton_schulz(
    x: Tensor, coefficients: Coefficients, steps: int, eps: Scalar, dtype: torch.dtype
) -> Tensor:
    if x.shape[1] > x.shape[2]:  # XXᵀ should be the smaller square
        return _newton_schulz(x.mT, coefficients, steps, eps, dtype).mT
    a, b, c = coefficients
    rounds_by_hand = dtype is torch.bfloat16 and x.is_cpu
    if rounds_by_hand:
        rounded = _rounded_to_bfloat16
        x = rounded(x.float())
    else:
        rounded = _unchanged
        x = x.to(dtype)
    norm = rounded(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True))
    x = rounded(x / norm.clamp(min=eps))
    # A bfloat16 product sums in float32 and rounds once. A CPU without instructions for that gets
    # the same numbers in half the time from float32's kernels.
    if rounds_by_hand and _torch.cpu_has_bfloat16():
        x = x.to(dtype)
        rounded = _unchanged
    for _ in range(steps):
        gram = rounded(x @ x.mT)
        polynomial = rounded(gram.baddbmm(gram, gram, beta=b, alpha=c))
        x = rounded(x.baddbmm(polynomial, x, beta=a))
    return x


def _unchanged(x: Tensor) -> Tensor:
    return x


def _rounded_to_bfloat16(x: Tensor) -> Tensor:
    """float32 with only its first 8 bits, by Veltkamp's split. A compiler would drop two casts."""
    scaled = x * (2**16 + 1)
    return scaled - (scaled - x)


def hidden_matrices(
    model: nn.Module, exclude: globs.Globs | None = None
) -> Callable[[str, Tensor], bool]:
    """A key for `partition` that takes the weights of hidden layers, which are what `muon` is for.

    Those are the parameters with two or more axes and "weight" in their own name, other than those
    of embeddings and norms. The output layer is left out too: it is taken to be the last such layer
    that the model defines. If it is not, name all that should be left out with ``exclude``.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    >>> hidden = optim.hidden_matrices(model)
    >>> [name for name, param in model.named_parameters() if hidden(name, param)]
    ['1.weight']
    """
    if isinstance(model, str):
        raise TypeError("hidden_matrices makes a key, and is not one. Pass hidden_matrices(model).")
    layout = ModuleLayout(model)
    params = held(layout.params)
    others = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
    places = [p for p in layout.params if params[p.name].ndim >= 2 and "weight" in p.key]
    layers = [place.name for place in places if not isinstance(place.module, others)]
    if exclude is None:
        left_out = layers[-1:]
    else:
        left_out = globs.matching(exclude, params, "exclude")
    tables = [place.name for place in places if isinstance(place.module, others)]
    names = set(layers).difference(left_out, tables)  # a layer may be tied to a table
    if not names:
        raise ValueError(
            "This model has no matrix but its embeddings and its output layer. Pass exclude=() to "
            "take the output layer, or give partition a glob."
        )

    def hidden_matrices(name: str, param: Tensor) -> bool:  # its name labels the group
        return name in names

    hidden_matrices._names_parameters = True  # type: ignore[attr-defined]
    return hidden_matrices
