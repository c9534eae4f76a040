"""Parts of optimizers, to chain. They keep the gradient's sign: a learning rate comes last."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from purestep.optim._counts import Factors
from purestep.optim._custom import FullTensors, Tensors
from purestep.optim._formula import Formula, Moved, Slot, add_scaled, blend, blend_square, root
from purestep.optim._hyperparams import Scalar, Setting, Settings, is_zero, named_betas
from purestep.optim._per_parameter import PerParameter
from purestep.optim._transform import Transform, keeping_sign


def momentum(
    momentum: Setting = 0.9, nesterov: bool = False, *, average: bool = False
) -> Transform:
    """b ← momentum·b + u, and u ← b. With ``nesterov``, u ← u + momentum·b.

    With ``average``, each u on the right is multiplied by 1 − momentum, so b is a moving average.

    >>> sgd = optim.chain(optim.momentum(0.9, nesterov=True), optim.scale_by_learning_rate(0.1))
    """

    def formula_for(h: dict[str, Scalar]) -> Formula:
        kept = h["momentum"]
        rate = 1 - h["momentum"]

        def advanced(velocity: Tensor, grad: Tensor) -> Tensor:
            if average:
                return blend(velocity, grad, rate)
            return add_scaled(grad, kept, velocity)

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            velocity = advanced(slot["velocity"], grad)
            return advanced(velocity, grad) if nesterov else velocity, {"velocity": velocity}

        return formula

    settings = Settings(momentum=momentum)
    part = PerParameter("momentum", settings, {"velocity": 0.0}, formula_for)
    return keeping_sign(part.transform())


def scale_by_adam(betas: tuple[Setting, Setting] = (0.9, 0.999), eps: Setting = 1e-8) -> Transform:
    """u ← m̂/(√v̂ + eps), where m̂ and v̂ are moving averages of u and u², divided by 1 − βᵗ.

    If the first of ``betas`` is 0, then m̂ is u, and takes no memory.

    >>> adam = optim.chain(optim.scale_by_adam(), optim.scale_by_learning_rate(1e-3))
    """
    rates = named_betas(betas)
    has_mean = not is_zero(rates["beta1"])
    if not has_mean:
        del rates["beta1"]

    def factors_for(h: dict[str, Scalar], count: Scalar) -> Factors:
        correction = (1 - h["beta2"] ** (count + 1)) ** 0.5
        size = correction
        if has_mean:
            size = correction / (1 - h["beta1"] ** (count + 1))
        return size, h["eps"] * correction

    def formula_for(h: dict[str, Scalar]) -> Formula:
        rate1 = 1 - h.get("beta1", 0)
        rate2 = 1 - h["beta2"]

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            if has_mean:
                new = {"exp_avg": blend(slot["exp_avg"], grad, rate1)}
            else:
                new = {}
            new["exp_avg_sq"] = blend_square(slot["exp_avg_sq"], grad, rate2)
            size, eps = factors
            return new.get("exp_avg", grad) / (root(new["exp_avg_sq"]) + eps) * size, new

        return formula

    moments = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    if not has_mean:
        del moments["exp_avg"]
    settings = Settings(**rates, eps=eps)
    part = PerParameter("scale_by_adam", settings, moments, formula_for, factors_for)
    return keeping_sign(part.transform())


def add_decayed_weights(weight_decay: Setting) -> Transform:
    """u ← u + weight_decay·θ. It is an L2 penalty before `scale_by_adam`, and decoupled after it.

    >>> adamw = optim.chain(
    ...     optim.scale_by_adam(), optim.add_decayed_weights(0.1), optim.scale_by_learning_rate(0.1)
    ... )
    """

    def formula_for(h: dict[str, Scalar]) -> Formula:
        return lambda grad, param, slot, _: (add_scaled(grad, h["weight_decay"], param), slot)

    settings = Settings(weight_decay=weight_decay)
    sparse: Literal["rows", "densify"] = "rows" if is_zero(weight_decay) else "densify"
    part = PerParameter("add_decayed_weights", settings, {}, formula_for, sparse=sparse)
    return keeping_sign(part.transform())


def scale_by_trust_ratio(trust_coefficient: Setting = 1.0) -> Transform:
    """u ← trust_coefficient·‖θ‖/‖u‖·u for each parameter, as in LARS and LAMB.

    If either norm is 0, then u stays as it is.

    >>> lamb = optim.chain(
    ...     optim.scale_by_adam(), optim.scale_by_trust_ratio(), optim.scale_by_learning_rate(1e-3)
    ... )
    """

    def rule(
        grads: Tensors, slots: dict[str, Slot], params: Tensors, h: Tensors, counts: Tensors
    ) -> tuple[Tensors, dict[str, Slot]]:
        # As vectors, so that the ratios take the same few operations for any number of tensors.
        sizes = torch.stack([norm(params[name]) for name in grads])
        lengths = torch.stack([norm(grad) for grad in grads.values()])
        is_defined = (sizes > 0) & (lengths > 0)
        ratios = h["trust_coefficient"] * sizes / torch.where(is_defined, lengths, 1)
        each = torch.where(is_defined, ratios, 1).unbind()
        return {name: grads[name] * ratio for name, ratio in zip(grads, each, strict=True)}, slots

    settings = Settings(trust_coefficient=trust_coefficient)
    return keeping_sign(FullTensors("scale_by_trust_ratio", settings, rule).transform())


def norm(tensor: Tensor) -> Tensor:
    """In float32 or better."""
    return torch.linalg.vector_norm(tensor.float() if tensor.itemsize < 4 else tensor)
