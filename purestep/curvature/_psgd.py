"""Preconditioned SGD, with Kronecker factors."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values.context import Context
from purestep._values.tree import Tree
from purestep.curvature._layers import Layer
from purestep.curvature._linalg import identity
from purestep.curvature._method import (
    CurvatureState,
    Method,
    Numbers,
    Refresh,
    Slot,
    Tapping,
    shared_randomness,
)
from purestep.optim._hyperparams import Setting


def psgd(rate: Setting = 0.01, every: int = 10, *, warmup: int = 0) -> GradientMaker:
    """Kronecker PSGD (Li, 2018): G ← QlᵀQl·G·QrᵀQr for each layer, with triangular Ql and Qr.

    A refresh draws v ~ N(0, I) and takes a = Ql·(Hv)·Qrᵀ and b = Ql⁻ᵀ·v·Qr⁻¹, for the loss's
    Hessian H. With E = triu(aaᵀ − bbᵀ) for Ql and triu(aᵀa − bᵀb) for Qr, each moves by
    Q ← Q − rate·EQ / max|E|. It learns slowly, so refresh often. The loss must be twice
    differentiable.

    >>> maker = ps.curvature.psgd(rate=0.05, every=2)
    """
    return _PSGD(Refresh(every, warmup), rate=rate)


class _PSGD(Method):
    title = "psgd"

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        # The products are kept too, which halves the work of the steps between refreshes.
        sizes = dict(zip(("left", "right"), matrix.shape, strict=True))
        return {
            f"{kind}_{side}": identity(size, matrix)
            for kind in "QP"
            for side, size in sizes.items()
        }

    def zeros_for(self, slot: Slot) -> Slot:
        shape = len(slot["Q_left"]), len(slot["Q_right"])
        return {key: slot["Q_left"].new_zeros(shape) for key in ("v", "Hv")}

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        own = objective.params
        with shared_randomness(objective.context, "psgd", state.failures.device):
            probes = {
                name: torch.randn_like(own[name]) for layer in state.layers for name in layer.names
            }

        def statistics(
            loss: Tensor, weight: Tensor, params: dict[str, Tensor], scale: Tensor | None
        ) -> Tree:
            inputs, seed = (
                [params[name] for name in probes],
                scale if scale is None else scale.to(loss.dtype),
            )
            grads = torch.autograd.grad(loss, inputs, seed, create_graph=True, allow_unused=True)
            used = {
                name: grad for name, grad in zip(probes, grads, strict=True) if grad is not None
            }
            slope = sum(((grad * probes[name]).sum() for name, grad in used.items()), loss * 0)
            products = torch.autograd.grad(slope, inputs, retain_graph=True, materialize_grads=True)
            unscaled = {
                n: p.detach() if scale is None else p.detach().float() / scale
                for n, p in zip(probes, products, strict=True)
            }
            return {
                layer.weight: {"v": layer.matrix(probes), "Hv": layer.matrix(unscaled)}
                for layer in state.layers
                if layer.weight in used
            }

        return objective(_tap=Tapping(lambda modules: sdpa_kernel(SDPBackend.MATH), statistics))

    def advanced(
        self,
        layer: Layer,
        slot: Slot,
        statistics: Slot | None,
        grads: dict[str, Tensor],
        numbers: Numbers,
        context: Context,
    ) -> Slot:
        assert statistics is not None
        balance = (slot["Q_left"].abs().amax() / slot["Q_right"].abs().amax()).sqrt()
        left, right = slot["Q_left"] / balance, slot["Q_right"] * balance
        a = left @ statistics["Hv"] @ right.T
        b = torch.linalg.solve_triangular(right, statistics["v"], upper=True, left=False)
        b = torch.linalg.solve_triangular(left.T, b, upper=False)
        new: Slot = {}
        for side, factor, x, y in (("left", left, a, b), ("right", right, a.T, b.T)):
            # xxᵀ − yyᵀ is the symmetric part of one product.
            product = (x + y) @ (x - y).T
            error = (product + product.T).triu()
            size = error.abs().amax().clamp(min=torch.finfo(error.dtype).tiny)
            factor = factor - (error * (numbers["rate"] / size)) @ factor
            new |= {f"Q_{side}": factor, f"P_{side}": factor.T @ factor}
        return new

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        return layer.between(slot["P_left"], grads, slot["P_right"])
