"""Preconditioned SGD, with Kronecker factors."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values.tree import Tree
from purestep.curvature._layers import Layer, Tapping
from purestep.curvature._linalg import identity
from purestep.curvature._method import CurvatureState, Evidence, Method, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings


def psgd(rate: Setting = 0.01, every: int = 10, *, warmup: int = 0) -> GradientMaker:
    """Kronecker PSGD (Li, 2018): G ← QlᵀQl·G·QrᵀQr for each layer, with triangular Ql and Qr.

    A refresh draws v ~ N(0, I) and takes a = Ql·(Hv)·Qrᵀ and b = Ql⁻ᵀ·v·Qr⁻¹, for the loss's
    Hessian H. With E = triu(aaᵀ − bbᵀ) for Ql and triu(aᵀa − bᵀb) for Qr, each moves by
    Q ← Q − rate·EQ / max|E|. It learns slowly, so refresh often. The loss must be twice
    differentiable.

    >>> maker = ps.curvature.psgd(rate=0.05, every=2)
    """
    return _PSGD(Timing(every, warmup), Settings(rate=rate))


class _PSGD(Method):
    title = "psgd"

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        # The products P = QᵀQ are kept too, which halves the work of the steps between refreshes.
        keys = ("Q_left", "Q_right", "P_left", "P_right")
        sizes = (*matrix.shape, *matrix.shape)
        return {key: identity(size, matrix) for key, size in zip(keys, sizes, strict=True)}

    def zeros_for(self, slot: Slot) -> Slot:
        shape = len(slot["Q_left"]), len(slot["Q_right"])
        return {key: slot["Q_left"].new_zeros(shape) for key in ("v", "Hv")}

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        own = objective.params
        names = [name for layer in state.layers for name in layer.names]
        with self.shared_randomness(objective.context, state.failures.device):
            probes = {name: torch.randn_like(own[name]) for name in names}

        def statistics(loss: Tensor, weight: Tensor, params: Tree, scale: Tensor | None) -> Tree:
            inputs = [params[name] for name in names]
            seed = scale if scale is None else scale.to(loss.dtype)
            grads = torch.autograd.grad(loss, inputs, seed, create_graph=True, allow_unused=True)
            used = {name: grad for name, grad in zip(names, grads, strict=True) if grad is not None}
            # Hv is the gradient of the slope along v.
            slope = sum(((grad * probes[name]).sum() for name, grad in used.items()), loss * 0)
            products = torch.autograd.grad(slope, inputs, retain_graph=True, materialize_grads=True)
            unscaled = {
                name: product.detach() if scale is None else product.detach().float() / scale
                for name, product in zip(names, products, strict=True)
            }
            return {
                layer.weight: {"v": layer.matrix(probes), "Hv": layer.matrix(unscaled)}
                for layer in state.layers
                if layer.weight in used
            }

        # Only attention's plain kernel has second derivatives.
        return objective(_tap=Tapping(lambda modules: sdpa_kernel(SDPBackend.MATH), statistics))

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        balance = (slot["Q_left"].abs().amax() / slot["Q_right"].abs().amax()).sqrt()
        left = slot["Q_left"] / balance
        right = slot["Q_right"] * balance
        a = left @ seen.statistics["Hv"] @ right.T
        b = torch.linalg.solve_triangular(right, seen.statistics["v"], upper=True, left=False)
        b = torch.linalg.solve_triangular(left.T, b, upper=False)
        new: Slot = {}
        for side, factor, x, y in (("left", left, a, b), ("right", right, a.T, b.T)):
            # xxᵀ − yyᵀ is the symmetric part of one product.
            product = (x + y) @ (x - y).T
            error = (product + product.T).triu()
            size = error.abs().amax().clamp(min=torch.finfo(error.dtype).tiny)
            factor = factor - (error * (seen.numbers["rate"] / size)) @ factor
            new |= {f"Q_{side}": factor, f"P_{side}": factor.T @ factor}
        return new

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        return layer.between(slot["P_left"], grads, slot["P_right"])
